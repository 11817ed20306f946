"""From labels and patient ids as typed to classes and patients."""

import os
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from qpnet.data.dataset import Listing, texts
from qpnet.data.limits import MAX_CLASSES
from qpnet.data.words import counted, folded, listed, natural, spellings, tidy
from qpnet.errors import require

_CHOICE = re.compile(r"\([\w-]+(\|[\w-]+)+\)")


def with_classes(listing: Listing, origin: str, wanted: Sequence[str], known: Sequence[str] = ()) -> Listing:
    """Spells each label one way, keeps the `wanted` classes, and orders them. `known` are a trained model's."""
    spelling = spellings(listing.labels, known)
    listing = replace(listing, labels=texts([spelling[label] for label in listing.labels]))
    if merged := [f"{label!r} as {name!r}" for label, name in spelling.items() if tidy(label) != name]:
        listing = listing.noting(f"Read the labels {listed(merged)}.")
    if (unlabelled := listing.labels == "").any():
        first = int(unlabelled.argmax())
        name = (listing.refs or [])[first].path if listing.table is None else f"row {listing.table.index[first]}"
        note = f"Left out {counted(unlabelled.sum(), 'item')} without a label, such as {name}."
        listing = listing.only(~unlabelled).noting(note)
    present = set(spelling.values()) - {""}
    classes = [name for name in map(tidy, listing.classes) if name in present]
    classes += sorted(present - set(classes), key=natural)
    if wanted:
        classes = _chosen(classes, wanted, origin, strict=not known)
        listing = listing.only(np.isin(listing.labels, classes))
    require(classes, f"{origin} has no item with a label{f' among {listed(wanted)}' if wanted else ''}.")
    return replace(listing, classes=tuple(classes))


def check_classes(listing: Listing, origin: str) -> None:
    classes, count = listing.classes, len(listing.labels)
    require(
        len(classes) > 1,
        f"{origin} has only one class, {classes[0]!r}. A classifier needs at least two: "
        "one folder for each class, or different values in the label column.",
    )
    singles = sum(items == 1 for items in Counter(listing.labels).values())
    require(
        len(classes) <= MAX_CLASSES and (len(classes) <= 10 or 2 * singles <= len(classes)),
        f"{origin} has {len(classes):,} different labels for {count:,} items ({listed(classes, 4)}). The limit is "
        f"{MAX_CLASSES:,} classes, most with several items. If these are measurements or ids, choose with --label.",
    )


def with_patients(listing: Listing, origin: str, pattern: str | None, *, strict: bool) -> Listing:
    """Fills in unknown patients from the images' names."""
    if not pattern or listing.refs is None:
        require(not pattern or not strict, f"--patient-pattern reads image names, and {origin} is a table.")
        return listing
    root = origin if os.path.isdir(origin) else os.path.dirname(origin)
    names = [ref.path.removeprefix(root + os.sep) for ref in listing.refs]
    expression = re.compile(pattern)
    # A group that only lists words, as in person\d+_(bacteria|virus), is there to choose and not to capture.
    groups = ["patient"] if "patient" in expression.groupindex else list(range(1, expression.groups + 1))
    captures = expression.groups > len(_CHOICE.findall(pattern))

    def patient(name: str) -> str:
        match = expression.search(os.path.basename(name)) or expression.search(name)
        return "" if not match else "_".join(match[group] or "" for group in groups) if captures else match[0]

    found = list(map(patient, names))
    example = next(((name, patient) for name, patient in zip(names, found, strict=True) if patient), None)
    if example is None:
        require(not strict, f"--patient-pattern '{pattern}' matches no image's name, such as {names[0]}.")
        return listing
    note = (
        f"--patient-pattern found {counted(len(set(found) - {''}), 'patient')}, such as {example[1]} in {example[0]}."
    )
    if unmatched := found.count(""):
        note += f" It does not match {counted(unmatched, 'image')}."
    return replace(listing, patients=np.where(listing.patients == "", texts(found), listing.patients)).noting(note)


def one_spelling(patients: np.ndarray) -> np.ndarray:
    spelling = spellings(patients)
    return np.array([spelling[patient] for patient in patients], str)


def _chosen(classes: list[str], wanted: Sequence[str], origin: str, *, strict: bool) -> list[str]:
    by_name = {folded(name): name for name in classes}
    names = [name for item in map(str, wanted) for name in ([item] if folded(item) in by_name else item.split(","))]
    missing = listed(repr(name) for name in names if folded(name) not in by_name)
    require(not (strict and missing), f"--classes: {origin} has no class {missing}. It has {listed(classes, 40)}.")
    return list(dict.fromkeys(by_name[folded(name)] for name in names if folded(name) in by_name))

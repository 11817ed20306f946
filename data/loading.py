"""From DATA to a decoded, split data set."""

import hashlib
import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from qpnet.data import splits
from qpnet.data.covidx import LABEL_FILE
from qpnet.data.dataset import SPLIT_TYPE, Dataset, Listing
from qpnet.data.decoded import decode_all, unreadable_error
from qpnet.data.labels import check_classes, one_spelling, with_classes, with_patients
from qpnet.data.settings import DataSettings
from qpnet.data.sources import Trained, origin_of, read
from qpnet.data.splits import folds
from qpnet.data.words import counted, folded, listed, split_named
from qpnet.errors import UserError, require

__all__ = ["folds", "load", "load_for_scoring", "load_unsplit"]


def load(spec: str, settings: DataSettings, *, size: int, seed: int, validation: bool = True) -> Dataset:
    """The data with all its splits, none leaking into another. Without `validation`, such items are for training."""
    return splits.split(load_unsplit(spec, settings, size=size), settings, seed, validation=validation)


def load_unsplit(spec: str, settings: DataSettings, *, size: int) -> Dataset:
    """The data with only the splits that it names itself ("" for other items), leaks and all."""
    origin = origin_of(spec)
    listing = with_classes(read(origin, settings), origin, settings.classes)
    check_classes(listing, origin)
    return assemble(with_patients(listing, origin, settings.patient_pattern, strict=True), origin, settings, size)


def load_for_scoring(
    spec: str,
    settings: DataSettings,
    *,
    size: int,
    classes: Sequence[str],
    seen_digests: Collection[str],
    seen_patients: Collection[str],
    split: str | None,
    include_seen: bool,
    features: Sequence[str] = (),
    categories: Mapping[str, Sequence[str]] | None = None,
) -> Dataset:
    """The items of other data on which to score a model, as "test"; those that it has seen are "dropped".

    A model of a table gives its `features` and `categories`, as `record` stores them.
    """
    origin = origin_of(spec)
    listing = _one_split(read(origin, settings, Trained(features, categories)), origin, split)
    require(listing.refs is None or not features, f"{origin} holds images, and the model was trained on a table.")
    listing = with_classes(listing, origin, settings.classes, known=classes)
    unknown = listed(repr(name) for name in listing.classes if name not in classes)
    require(
        not unknown,
        f"{origin} has classes that the model does not know: {unknown}. It knows {listed(classes, 40)}. "
        "Rename them, or leave them out with --classes.",
    )
    listing = with_patients(replace(listing, classes=tuple(classes)), origin, settings.patient_pattern, strict=False)
    dataset = assemble(listing, origin, settings, size)
    seen, notes = np.zeros(len(dataset), bool), list[str]()
    if not include_seen:
        seen, notes = _seen(dataset, set(seen_digests), set(map(folded, seen_patients)) - {""})
    require(
        not seen.all(),
        f"Every {dataset.noun} to score in {origin} was used to train the model, or is of a patient who was. "
        "Use other data, or --include-seen to score them all the same.",
    )
    return replace(dataset, splits=np.where(seen, "dropped", "test").astype(SPLIT_TYPE), notes=(*dataset.notes, *notes))


def assemble(listing: Listing, origin: str, settings: DataSettings, size: int) -> Dataset:
    """Decodes and groups a listing whose classes are settled."""
    if listing.table is not None:
        from qpnet.data.tables import row_digests

        require(not settings.masks, f"--masks is for images, and {origin} is a table.")
        digests, patients = row_digests(listing.table), one_spelling(listing.patients)
        return Dataset(
            **_common(listing, origin),
            names=np.char.add("row ", listing.table.index.to_numpy().astype("U8")),
            patients=patients,
            digests=digests,
            groups=splits.link(patients),
            key=hashlib.sha256(digests.data).hexdigest()[:32],
            table=listing.table.reset_index(drop=True),
        )
    return _assemble_images(listing, origin, settings, size)


def _assemble_images(listing: Listing, origin: str, settings: DataSettings, size: int) -> Dataset:
    refs = listing.refs or []
    if settings.masks and (bare := [ref.path for ref in refs if not ref.mask]):
        raise UserError(
            f"--masks needs a mask for every image, and {len(bare):,} of {len(refs):,} have none: {listed(bare, 3)}. "
            "Put them in a masks folder beside the images under the same names, or in a manifest's mask column."
        )
    decoded = decode_all(refs, listing.identity, settings, size)
    skipped = {refs[row].path: cause.removeprefix(f"{refs[row].path}: ") for row, cause in decoded.unreadable.items()}
    if skipped:
        if not settings.skip_unreadable:
            raise unreadable_error(list(decoded.unreadable.values()), "Mend or remove them, or add --skip-unreadable.")
        listing = listing.only(~np.isin(np.arange(len(refs)), list(decoded.unreadable)))
        listing = listing.noting(f"Skipped {counted(len(skipped), 'unreadable image')}: {listed(skipped, 3)}.")
    facts = dict(decoded.facts)
    digests, listing = facts.pop("digest"), _with_dicom_patients(listing, facts.pop("patient"))
    if settings.window is None and np.char.startswith(facts["mode"], "CT ").any():
        listing = listing.noting("Chest CT is read through the lung window, other CT through its own; see --window.")
    names, patients = np.array([ref.path for ref in listing.refs or []]), one_spelling(listing.patients)
    # Many patients have an empty slice, and that does not make them one person.
    content = np.where(facts["blank"] & (patients != ""), "", digests)
    return Dataset(
        **_common(listing, origin),
        names=names,
        patients=patients,
        digests=digests,
        groups=splits.link(patients, content, names),
        key=decoded.key,
        refs=listing.refs,
        pixels=decoded.pixels,
        masks=decoded.masks,
        facts=facts,
        skipped=skipped,
    )


def _common(listing: Listing, origin: str) -> dict[str, Any]:
    numbers = {name: number for number, name in enumerate(listing.classes)}
    return {
        "origin": origin,
        "classes": listing.classes,
        "labels": np.array([numbers[label] for label in listing.labels], np.int32),
        "splits": listing.splits.astype(SPLIT_TYPE),
        "columns": listing.columns,
        "notes": listing.notes,
    }


def _with_dicom_patients(listing: Listing, ids: np.ndarray) -> Listing:
    usable = (listing.patients == "") & (ids != "")
    if len(set(ids[usable].tolist())) == 1 and len(set(listing.labels[usable])) > 1:
        return listing.noting("All the DICOM files have the same PatientID, so it is not used to tell patients apart.")
    return replace(listing, patients=np.where(usable, ids.astype(object), listing.patients))


def _one_split(listing: Listing, origin: str, split: str | None) -> Listing:
    if label_file := LABEL_FILE.fullmatch(os.path.basename(origin)):
        split = split or label_file["split"]
    named = set(listing.splits) - {""}
    if split == "all" or (split is None and "test" not in named):
        return listing
    name = split_named(split or "test")
    require(name in named, f"--split {split}: {origin} has no such split. Use {listed([*sorted(named), 'all'])}.")
    return listing.only(listing.splits == name)


def _seen(dataset: Dataset, digests: set[str], patients: set[str]) -> tuple[np.ndarray, list[str]]:
    """The items that a model was trained on or whose patients it was, and notes that say so."""
    same = np.array([digest in digests for digest in dataset.digests.tolist()])
    # Where equal rows are common, a match is chance, unless this table holds the whole of the training table.
    if dataset.table is not None and same.sum() < len(digests) and dataset.table.duplicated().mean() > 0.01:
        same[:] = False
    shared = {patient for patient in set(dataset.patients.tolist()) if folded(patient) in patients}
    # Unrelated data sets both count their patients 1, 2, 3. A shared item shows that these are related.
    counters = set() if same.any() else {patient for patient in shared if patient.isdigit() and len(patient) < 6}
    known = np.isin(dataset.patients, list(shared - counters)) & ~same
    notes = [
        f"Left out {counted(mask.sum(), dataset.noun)} {reason} the model was trained on; --include-seen counts them."
        for mask, reason in ((same, "that"), (known, "of patients whom"))
        if mask.any()
    ]
    if counters:
        notes.append(
            f"Patients numbered {listed(sorted(counters), 3)} are also in the training data. No {dataset.noun} is "
            "shared, so they are taken to be other people. If they are the same, this score is too high."
        )
    return same | known, notes

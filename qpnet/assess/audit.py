"""Looks for the leaks and shortcuts that make a high score mean little."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from qpnet.assess.near_duplicates import near_duplicates
from qpnet.assess.shortcuts import Guess, by_category, by_frame, by_threshold, size_bins
from qpnet.data.dataset import Dataset
from qpnet.data.words import counted, listed

QUICK_IMAGES, FULL_IMAGES = 1500, 4000  # How many frames are read.
GIVEAWAY = 0.99  # No honest measurement tells the class this well on its own.
EXAMPLES = 20


@dataclass(frozen=True)
class Finding:
    kind: str  # duplicates, near-duplicates, conflicting-labels, patient-leak or shortcut.
    message: str
    details: dict[str, Any] = field(default_factory=dict)  # JSON values.


def audit(dataset: Dataset, *, quick: bool = False) -> list[Finding]:
    """`quick` reads fewer frames and does not search for near duplicates. Its messages name no file and no patient."""
    findings = [*_shared_patients(dataset), *_source_shortcut(dataset)]
    if dataset.table is not None:
        return [*findings, *([] if quick else _conflicting_rows(dataset)), *_giveaway_columns(dataset)]
    copies = _sharing(dataset.digests)
    return [
        *_duplicates(dataset, copies),
        *([] if quick else _near_duplicates(dataset)),
        *_conflicts(dataset, copies),
        *findings,
        *_image_shortcuts(dataset, QUICK_IMAGES if quick else FULL_IMAGES),
    ]


def _sharing(values: np.ndarray) -> list[list[int]]:
    """The sets of items with the same value."""
    items = defaultdict(list)
    for item in np.flatnonzero(values != "").tolist():
        items[values[item]].append(item)
    return [same for same in items.values() if len(same) > 1]


def _examples(dataset: Dataset, sets: list[list[int]]) -> dict[str, Any]:
    return {"count": len(sets), "examples": [dataset.names[items[:EXAMPLES]].tolist() for items in sets[:EXAMPLES]]}


def _duplicates(dataset: Dataset, copies: list[list[int]]) -> Iterator[Finding]:
    # Copies in different groups are the empty slices of different patients.
    copies = [items for items in copies if len(set(dataset.groups[items])) == 1]
    across = [items for items in copies if len(set(dataset.splits[items])) > 1]
    within = [items for items in copies if len(set(dataset.splits[items])) == 1]
    if across:
        tested = sum(int((dataset.splits[items] == "test").sum()) for items in across)
        yield Finding(
            "duplicates",
            f"The data's own split has {counted(len(across), 'image')} on more than one side, which affects "
            f"{counted(tested, 'test image')}. A model can get those right from memory. qpnet drops the copies from "
            "training; remove them before you compare with a score from another tool.",
            _examples(dataset, across),
        )
    if within:
        yield Finding(
            "duplicates",
            f"Exact copies within a split: {sum(len(items) - 1 for items in within):,}, of "
            f"{counted(len(within), 'image')}. They do not leak, but each counts again in training or in the score. "
            "Keep one of each.",
            _examples(dataset, within),
        )


def _near_duplicates(dataset: Dataset) -> Iterator[Finding]:
    if pairs := near_duplicates(dataset):
        yield Finding(
            "near-duplicates",
            f"Held-out images that look almost the same as a training image: {len(pairs):,}, such as "
            f"{' and '.join(dataset.names[pairs[0]])}. They may be one picture saved twice, or neighbouring slices of "
            "one scan, and they raise the score. Remove them, or give patient ids so that they stay on one side.",
            _examples(dataset, pairs),
        )


def _conflicts(dataset: Dataset, copies: list[list[int]]) -> Iterator[Finding]:
    if conflicts := [items for items in copies if len(set(dataset.labels[items])) > 1]:
        yield Finding(
            "conflicting-labels",
            f"The same {dataset.noun} has different labels in {counted(len(conflicts), 'case')}. No model can get "
            "both right, and other labels may be wrong too. Check them against the records.",
            _examples(dataset, conflicts),
        )


def _conflicting_rows(dataset: Dataset) -> Iterator[Finding]:
    from qpnet.data.tables import row_hashes

    hashes = row_hashes(dataset.table)
    if hashes.duplicated().mean() < 0.1:  # In a table of a few coarse columns, equal rows are different people.
        yield from _conflicts(dataset, _sharing(np.where(hashes.duplicated(keep=False), hashes.astype(object), "")))


def _shared_patients(dataset: Dataset) -> Iterator[Finding]:
    known = dataset.patients != ""
    sides = Counter(patient for patient, _ in set(zip(dataset.patients[known], dataset.splits[known], strict=True)))
    if shared := sorted(str(patient) for patient, count in sides.items() if count > 1):
        yield Finding(
            "patient-leak",
            f"The data's own split has {counted(len(shared), 'patient')} on more than one side, so a model could "
            f"recognise the person instead of the disease. qpnet drops their {dataset.noun}s from training; to keep "
            "them, split by patient or let qpnet make the split.",
            {"count": len(shared), "examples": shared[:EXAMPLES]},
        )


def _shortcut(cue: str, what: str, guess: Guess, advice: str) -> Iterator[Finding]:
    if guess.beats_chance:
        message = (
            f"The class can be told from {what} alone with {guess.balanced_accuracy:.0%} balanced accuracy, where "
            f"chance gives {guess.chance:.0%}. {advice}"
        )
        yield Finding("shortcut", message, {"cue": cue, **guess._asdict()})


def _source_shortcut(dataset: Dataset) -> Iterator[Finding]:
    if "source" in dataset.columns:
        advice = (
            "A model can score well by recognising the hospital or scanner. Read the scores by source, and test on "
            "a source that has every class."
        )
        yield from _shortcut("source", "the source column", by_category(dataset, dataset.columns["source"]), advice)


def _image_shortcuts(dataset: Dataset, frames: int) -> Iterator[Finding]:
    advice = (
        "Unless the finding itself reaches the edge, the classes differ in markers, padding or positioning, which a "
        "model can learn in its place. Crop the images or train with --masks, and test on data from another site."
    )
    yield from _shortcut("frame", "the outer frame of the image", by_frame(dataset, frames), advice)
    advice = (
        "The classes were acquired or exported in different ways, which leaves traces in the pixels. Export them all "
        "in one way, and test on data from another site."
    )
    facts = dataset.facts
    yield from _shortcut("size", "the image's size", by_category(dataset, size_bins(facts)), advice)
    for cue, name in ("format", "format"), ("mode", "colour mode"):
        what = f"the file's {name} ({listed(np.unique(facts[cue]), 4)})"
        yield from _shortcut(cue, what, by_category(dataset, facts[cue]), advice)


def _giveaway_columns(dataset: Dataset) -> Iterator[Finding]:
    advice = "If it was recorded after the diagnosis or derived from it, leave it out with --ignore-columns."
    for name, guess in by_threshold(dataset):
        if guess.balanced_accuracy >= GIVEAWAY:
            yield from _shortcut(name, f"the column {name!r}", guess, advice)

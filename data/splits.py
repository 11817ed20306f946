"""Seeded, stratified splits in which no patient and no image is on two sides."""

from dataclasses import replace

import numpy as np

from qpnet.data.dataset import SPLIT_TYPE, Dataset
from qpnet.data.settings import DataSettings
from qpnet.data.words import counted, listed
from qpnet.errors import require

ENOUGH_VALIDATION = 100


def link(*keys: np.ndarray) -> np.ndarray:
    """Numbers the groups of items that share a value of any key, directly or through others. "" links nothing."""
    parent = list(range(len(keys[0])))

    def root(item: int) -> int:
        while parent[item] != item:
            parent[item] = parent[parent[item]]
            item = parent[item]
        return item

    for key in keys:
        first: dict[str, int] = {}
        for item, value in enumerate(key.tolist()):
            if value and (other := first.setdefault(value, item)) != item:
                low, high = sorted((root(item), root(other)))
                parent[high] = low
    return np.unique([root(item) for item in range(len(parent))], return_inverse=True)[1].astype(np.int32)


def split(dataset: Dataset, settings: DataSettings, seed: int, *, validation: bool) -> Dataset:
    """Keeps the splits that the data names, drops what leaks into them, and makes the missing ones."""
    dataset = _assign(dataset, dataset.splits == "", "train")
    _require_training(dataset, "has no training {noun}s of {classes}. Add some, or choose classes with --classes.")
    if len(dataset.rows("test")):
        dataset = _drop_leaks(dataset, "test", ("train", "validation"))
    else:
        dataset = _make_test(dataset, settings.test_share, seed)
    if not validation:
        return _assign(dataset, dataset.splits == "validation", "train")
    return _make_validation(_drop_leaks(dataset, "validation", ("train",)), settings.validation_share, seed)


def folds(
    dataset: Dataset, k: int, seed: int, validation_share: float = DataSettings.validation_share
) -> list[Dataset]:
    """k splits of all the items, whatever their split was. Each item is a test item once.

    A `validation_share` of 0 makes no validation splits.
    """
    require(k >= 2, f"--folds must be at least 2; got {k}.")
    rng, left, made = np.random.default_rng([seed, 2]), np.ones(len(dataset), bool), []
    for fold in range(k):
        test = left if fold == k - 1 else _hold_out(dataset, left, 1 / (k - fold), rng, at_least_one=False)
        require(test.any(), f"{dataset.origin} has too few patients or {dataset.noun}s for {k} folds. Use fewer.")
        left = left & ~test
        notes = (f"Fold {fold + 1} of {k}, drawn from all {counted(len(dataset), dataset.noun)} with seed {seed}.",)
        part = replace(dataset, splits=np.where(test, "test", "train").astype(SPLIT_TYPE), notes=notes)
        _require_training(part, "has too few patients or {noun}s of {classes} for folds. Choose with --classes.")
        made.append(_make_validation(part, validation_share, seed + fold) if validation_share else part)
    return made


def touching(dataset: Dataset, chosen: np.ndarray) -> np.ndarray:
    """The items that are in one group with any chosen item."""
    return (np.bincount(dataset.groups, chosen) > 0)[dataset.groups]


def _assign(dataset: Dataset, chosen: np.ndarray, name: str, *notes: str) -> Dataset:
    splits = np.where(chosen, name, dataset.splits).astype(SPLIT_TYPE)
    return replace(dataset, splits=splits, notes=dataset.notes + notes)


def _require_training(dataset: Dataset, problem: str) -> None:
    counts = np.bincount(dataset.labels[dataset.rows("train")], minlength=len(dataset.classes))
    missing = listed(repr(name) for name, count in zip(dataset.classes, counts, strict=True) if not count)
    require(not missing, f"{dataset.origin} {problem.format(noun=dataset.noun, classes=missing)}")


def _drop_leaks(dataset: Dataset, kept: str, others: tuple[str, ...]) -> Dataset:
    held = dataset.splits == kept
    leaking = touching(dataset, held) & np.isin(dataset.splits, others)
    if not leaking.any():
        return dataset
    copies = 0 if dataset.table is not None else np.isin(dataset.digests[leaking], dataset.digests[held]).sum()
    causes = (copies, f"identical to a {kept} image"), (leaking.sum() - copies, f"of a patient in the {kept} set")
    note = (
        f"Dropped {counted(leaking.sum(), dataset.noun)} from {' and '.join(others)} that would leak: "
        f"{', '.join(f'{count:,} {cause}' for count, cause in causes if count)}. The {kept} set is as given."
    )
    dataset = _assign(dataset, leaking, "dropped", note)
    _require_training(
        dataset,
        f"leaks: every training {{noun}} of {{classes}} is also in the {kept} set, or is of a patient who is. "
        f"Give the {kept} set patients and {{noun}}s of its own, or remove the split to have one made.",
    )
    return dataset


def _make_test(dataset: Dataset, share: float, seed: int) -> Dataset:
    pool = ~touching(dataset, dataset.splits == "validation")
    test = _hold_out(dataset, pool, share, np.random.default_rng([seed, 0]))
    return _made(dataset, test, "test", f"Held out {counted(test.sum(), dataset.noun)} for testing")


def _make_validation(dataset: Dataset, share: float, seed: int) -> Dataset:
    training, given = dataset.splits == "train", dataset.labels[dataset.rows("validation")]
    wanted = share * (training.sum() + len(given))
    if len(given) >= min(ENOUGH_VALIDATION, wanted / 3):
        return dataset
    extra = _hold_out(dataset, training, (wanted - len(given)) / training.sum(), np.random.default_rng([seed, 1]))
    note = f"Held out {counted(extra.sum(), f'training {dataset.noun}')} for validation"
    if len(given):
        note += f", beside the {len(given):,} given, which are too few to choose a model by"
    return _made(dataset, extra, "validation", note)


def _made(dataset: Dataset, chosen: np.ndarray, name: str, note: str) -> Dataset:
    by_patient = ", keeping each patient on one side" if (dataset.patients != "").any() else ""
    dataset = _assign(dataset, chosen, name, f"{note}{by_patient}.")
    present = set(dataset.labels[dataset.rows(name)].tolist())
    require(
        present,
        f"{dataset.origin} is too small to hold out a {name} set: a class needs at least 3 different "
        f"{'patients' if by_patient else dataset.noun + 's'}.",
    )
    absent = listed(repr(label) for number, label in enumerate(dataset.classes) if number not in present)
    notes = (f"The {name} set has no {dataset.noun} of {absent}: too few, or a misspelt label.",) if absent else ()
    return replace(dataset, notes=dataset.notes + notes)


def _hold_out(
    dataset: Dataset, pool: np.ndarray, share: float, rng: np.random.Generator, *, at_least_one: bool = True
) -> np.ndarray:
    """Whole groups of the pool that hold about `share` of each class, and never all of one.

    A group may hold several classes, so the rarest class chooses first and the others make up what they then lack.
    """
    labels, groups = dataset.labels[pool], dataset.groups[pool]
    held, decided = np.zeros((2, dataset.groups.max() + 1), bool)
    members = [np.unique(groups[labels == label], return_counts=True) for label in np.unique(labels)]
    for ids, sizes in sorted(members, key=lambda member: len(member[0])):
        target, taken = share * sizes.sum(), sizes[held[ids]].sum()
        order = rng.permutation(np.flatnonzero(~decided[ids]))
        order = order[np.argsort(np.maximum(sizes[order], 1.5 * target), kind="stable")]  # Oversized groups go last.
        count = np.abs(taken + np.append(0, sizes[order].cumsum()) - target).argmin()
        held[ids[order[: max(count, at_least_one and not taken)]]] = True
        decided[ids] = True
    for ids, sizes in members:
        if held[ids].all():
            held[ids[sizes.argmax()]] = False
    return pool & held[dataset.groups]

"""Comparing, ordering and listing names as people mean them."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence

_DIGITS = re.compile(r"[0-9]+")
_WHOLE_NUMBER = re.compile(r"(-?[0-9]+)(\.0+|,00?)")
_SPLIT = re.compile(
    r"(?:(?P<train>train(ing)?)|(?P<validation>val(id(ation)?)?|dev)|(?P<test>test(ing)?|hold[ _-]?out))"
    r"([ _-]?(set|data|images))?"
)


def natural(name: str) -> str:
    """A sort key that puts 2 before 10 and ignores letter case."""
    return f"{_DIGITS.sub(lambda digits: digits[0].zfill(20), name.casefold())}\0{name}"


def tidy(name: str) -> str:
    """Without stray spaces, and without the ".0" that a spreadsheet gives to a whole number."""
    name = " ".join(unicodedata.normalize("NFC", name).replace("\u200b", "").split())
    return whole[1] if (whole := _WHOLE_NUMBER.fullmatch(name)) else name


def folded(name: str) -> str:
    """Equal for two spellings of one name."""
    return tidy(unicodedata.normalize("NFKC", name)).casefold().removesuffix(".")


def spellings(names: Iterable[str], known: Sequence[str] = ()) -> dict[str, str]:
    """Maps each name to the one spelling used for it: the known one, otherwise the most common."""
    counts = Counter(names)
    chosen = {folded(name): name for name in known}
    return {name: chosen.setdefault(folded(name), tidy(name)) for name, _ in counts.most_common()}


def split_named(name: str) -> str:
    """The split that a folder or cell names, or "" if none."""
    match = _SPLIT.fullmatch(folded(name))
    return next(split for split, text in match.groupdict().items() if text) if match else ""


def listed(names: Iterable[object], most: int = 8) -> str:
    texts = [str(name) for name in names]
    return ", ".join(texts[:most]) + (f" and {len(texts) - most:,} more" if len(texts) > most else "")


def counted(count: int | float, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"

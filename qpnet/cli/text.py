"""Each command's result in words."""

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from qpnet.report.numbers import number, percent, probability

Result = dict[str, Any]
MOST_CLASSES = 12  # With more, the confusion matrix is left to the JSON.


def table(lines: Iterable[Sequence[object]], left: int = 1) -> str:
    """The first `left` columns are names; the rest are set to the right."""
    cells = [[str(cell) for cell in line] for line in lines]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    aligned = (
        [c.ljust(w) if n < left else c.rjust(w) for n, (c, w) in enumerate(zip(line, widths, strict=True))]
        for line in cells
    )
    return "\n".join("  ".join(line).rstrip() for line in aligned)


def _paragraphs(*parts: str | None) -> str:
    return "\n\n".join(filter(None, parts))


def _findings(result: Result) -> Iterator[str]:
    for finding in result.get("findings", ()):
        yield textwrap.fill(f"! {finding['kind']}: {finding['message']}", 110, subsequent_indent="  ")


def scores(result: Result) -> str:
    low, high = result["intervals"]["accuracy"]
    headline = (
        f"{result['split'].capitalize()} accuracy {result['accuracy']:.1%} (95% interval {low:.1%} to {high:.1%}), "
        f"MCC {result['mcc']:.3f}, AUROC {number(result['auroc'])}, "
        f"on {result['n']:,}{' synthetic' * result['synthetic']} items"
    )
    if patients := result.get("patients"):
        headline += (
            f"\nBy patient: accuracy {patients['accuracy']:.1%}, MCC {patients['mcc']:.3f}, on {patients['n']:,}"
        )
    keys, called = (
        ("precision", "recall", "specificity", "f1"),
        result["classes"] * (len(result["classes"]) <= MOST_CLASSES),
    )
    lines = [
        [name, own["n"], *(f"{own[key]:.3f}" for key in keys), *counts[: len(called)]]
        for (name, own), counts in zip(result["per_class"].items(), result["confusion"], strict=True)
    ]
    classes = table([["class", "n", *keys, *(f"called {name}" for name in called)], *lines])
    by = [
        table(
            [
                [column, "n", "accuracy", "MCC"],
                *([value, s["n"], f"{s['accuracy']:.1%}", f"{s['mcc']:.3f}"] for value, s in parts.items()),
            ]
        )
        for column, parts in result.get("by", {}).items()
    ]
    report = result.get("report") and f"Report: {result['report']}"
    return _paragraphs(*_rules(result), _revision(result), classes, *by, headline, *_findings(result), report)


def _revision(result: Result) -> str | None:
    if revision := result.get("revision"):
        lines = (
            [when, f"{revision[when]['accuracy']:.1%}", f"{revision[when]['mcc']:.3f}"] for when in ("before", "after")
        )
        return table([["validation", "accuracy", "MCC"], *lines])
    return None


def _rules(result: Result) -> Iterator[str]:
    yield "\n".join(result.get("rules", ()))
    if result["recipe"] == "paper" and "over_runs" in result:
        lines = (
            [name, *(f"{line[key]:.3f}" for key in ("train_mcc", "test_mcc", "test_accuracy"))]
            for name, line in result["over_runs"].items()
        )
        yield table([[f"{len(result['runs'])} runs", "train MCC", "test MCC", "test accuracy"], *lines])
        yield f"Recovery decided {result['recovered']['test']:.1%} of the test items."
    if others := result.get("baselines"):
        yield table(
            [
                ["baseline", "accuracy", "MCC"],
                *([name, f"{s['accuracy']:.1%}", f"{s['mcc']:.3f}"] for name, s in others.items()),
            ]
        )


def _verdicts(items: list[Result]) -> str:
    return table(
        (
            [
                item["path"],
                item["label"],
                probability(item["probabilities"][item["label"]]),
                "unfamiliar" * item["unfamiliar"],
            ]
            for item in items
        ),
        left=2,
    )


def predictions(result: Result) -> str:
    items = result["predictions"]
    if result["out"]:
        unfamiliar = sum(item["unfamiliar"] for item in items)
        return f"Wrote {len(items):,} predictions ({unfamiliar:,} unfamiliar) to {result['out']}"
    return _verdicts(items)


def explanations(result: Result) -> str:
    return _paragraphs(_verdicts(result["explanations"]), f"Page: {result['out']}")


def _tests(result: Result) -> str | None:
    from qpnet.report.tables import tests_table

    return table(tests_table(result["tests"]), left=2) if result["tests"] else None


def comparison(result: Result) -> str:
    lines = (
        [r["run"], r["model"], r["backbone"] or "-", f"{r['accuracy']:.2%}", f"{r['mcc']:.3f}"] for r in result["rows"]
    )
    synthetic = "The data is synthetic." * result["rows"][0]["synthetic"]
    return _paragraphs(
        table([["run", "model", "backbone", "accuracy", "MCC"], *lines], left=3), _tests(result), synthetic
    )


def study(result: Result) -> str:
    from qpnet.report.tables import scores_table

    failed = "\n".join(f"! {name} failed: {cause}" for name, cause in result["failed"].items())
    parts = table(scores_table(result["rows"]), left=2), _tests(result), "The data is synthetic." * result["synthetic"]
    return _paragraphs(*parts, failed, *_findings(result), f"Report: {result['report']}")


def audit(result: Result) -> str:
    nothing = "No leak or shortcut was found. That does not prove there is none." * (not result["findings"])
    opening = f"{result['n']:,}{' synthetic' * result['synthetic']} items in {len(result['classes'])} classes."
    return _paragraphs(opening, "\n".join(result["notes"]), *_findings(result), nothing)


def benchmark(result: Result) -> str:
    lines = (
        [
            s["name"],
            f"{s['per_second']:,.0f} {s['unit']}/s",
            percent(s["share_of_peak"], 0),
            f"{s['first_call_seconds']:.1f} s",
        ]
        for s in result["stages"]
    )
    opening = f"{result['device']}; matrix products reach {result['peak_gflops']:,.0f} GFLOP/s."
    limit = result["limit"] and f"The limit of training here is {result['limit']}."
    return _paragraphs(opening, table([["stage", "rate", "share of peak", "first call"], *lines]), limit)


def cache(result: Result) -> str:
    if result["freed"] is not None:
        return f"Freed {result['freed'] / 1e9:.2f} GB in {result['folder']}"
    lines = [
        [entry["kind"], entry["used"][:16].replace("T", " "), f"{entry['bytes'] / 1e9:.2f} GB"]
        for entry in result["entries"]
    ]
    total = sum(entry["bytes"] for entry in result["entries"])
    return _paragraphs(table(lines, left=2), f"{total / 1e9:.2f} GB in {result['folder']}")

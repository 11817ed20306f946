"""A study's Table 1 and Table 2, as a page, CSV and LaTeX."""

from pathlib import Path
from typing import Any

from qpnet.data.sheets import write_csv
from qpnet.report.numbers import p_value
from qpnet.report.pages import TITLES, render
from qpnet.runs.files import write_json, write_text

FIGURES = {"accuracy": "Accuracy (%)", "precision": "Precision", "recall": "Recall", "f1": "F1", "mcc": "MCC"}
TESTS = {"p": "p, z-test", "mcnemar_p": "p, McNemar", "bootstrap_p": "p, bootstrap"}
LATEX = str.maketrans({"%": r"\%", "±": r"$\pm$", "<": "$<$", "–": "--"})
Table = list[list[str]]


def _figure(row: dict[str, Any], name: str) -> str:
    scale, digits = (100, 2) if name == "accuracy" else (1, 3)
    values = row[name], row["deviation"][name]
    return " ± ".join(f"{value * scale:.{digits}f}" for value in values if value is not None)


def scores_table(rows: list[dict[str, Any]]) -> Table:
    lines = [[row["backbone"] or "–", TITLES[row["model"]], *(_figure(row, name) for name in FIGURES)] for row in rows]
    return [["Backbone", "Model", *FIGURES.values()], *lines]


def tests_table(tests: list[dict[str, Any]]) -> Table:
    """Each p is followed by its value under Holm's correction."""
    lines = [
        [
            test["a"],
            test["b"],
            f"{100 * test['difference']:+.2f}",
            "{:+.2f} to {:+.2f}".format(*(100 * end for end in test["interval"])),
            f"{test['z']:.2f}",
            *(f"{p_value(test[key])} ({p_value(test[key + '_holm'])})" for key in TESTS),
        ]
        for test in tests
    ]
    return [["A", "B", "A – B (points)", "95% interval", "z", *(f"{title} (Holm)" for title in TESTS.values())], *lines]


def _latex(table: Table) -> str:
    header, *lines = (" & ".join(line).translate(LATEX) + r" \\" for line in table)
    columns = "ll" + "r" * (len(table[0]) - 2)
    return "\n".join(
        [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *lines, r"\hline", r"\end{tabular}", ""]
    )


def write_study(folder: Path, result: dict[str, Any]) -> None:
    rows, tests = result["rows"], result["tests"]
    write_csv(
        folder / "table1.csv",
        ["backbone", "model", "runs", *(name + part for name in FIGURES for part in ("", "_deviation"))],
        (
            [r["backbone"], r["model"], r["runs"], *(v for name in FIGURES for v in (r[name], r["deviation"][name]))]
            for r in rows
        ),
    )
    columns = ["a", "b", "difference", "z", *(key + part for key in TESTS for part in ("", "_holm"))]
    write_csv(
        folder / "table2.csv", [*columns, "low", "high"], ([*(t[c] for c in columns), *t["interval"]] for t in tests)
    )
    tables = {"table1": scores_table(rows), "table2": tests_table(tests)}
    for name, table in tables.items():
        write_text(folder / f"{name}.tex", _latex(table))
    write_json(folder / "study.json", result)
    write_text(folder / "report.html", render("study.html", study=result, synthetic=result["synthetic"], **tables))

"""Gathers what `report.html` shows. What could steer a user comes from validation data, never from test data."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qpnet import scores as metrics
from qpnet.api.models import Answers, items_of
from qpnet.api.rule_models import RuleModel
from qpnet.data.dataset import Dataset
from qpnet.report.pages import report_page
from qpnet.runs.files import write_text

if TYPE_CHECKING:
    from qpnet.api.training import Fitted

MISTAKES = 4
ROC_CLASSES = 8


def write_report(path: Path, dataset: Dataset, fitted: "Fitted", scores: dict[str, Any]) -> dict[str, Any]:
    """Returns the scores with what the look at the prototypes has added to them."""
    model, review = fitted.model, fitted.review()
    if review:
        scores = scores | {
            "faithfulness": review.faithfulness,
            "region": review.region,
            "evidence_places": review.places,
        }
        scores["impure"] = [card.id for card in review.cards if card.impure]
        scores["findings"] = [
            *scores["findings"],
            *(_border_finding(line) for line in review.places if line["suspect"]),
        ]
    rows, answers = dataset.rows("validation"), fitted.validation
    mistakes, curves = [], {}
    if answers is not None:
        curves = _roc_curves(dataset, rows, answers)
        wrong = _most_confident_mistakes(dataset, rows, answers)
        if len(wrong) and model.settings.model != "blackbox":
            truths = (dataset.classes[label] for label in dataset.labels[wrong])
            mistakes = list(zip(truths, model.explain_all(items_of(dataset, wrong)), strict=True))
    rules = model if isinstance(model, RuleModel) else None
    page = report_page(
        scores,
        model.settings,
        origin=dataset.origin,
        cards=review.cards if review else [],
        mistakes=mistakes,
        roc=curves,
        rules=rules and rules.rules,
        patches=rules.prototype_views() if rules else {},
    )
    write_text(path, page)
    return scores | {"report": path.name}


def _border_finding(line: dict[str, Any]) -> dict[str, Any]:
    facts = []
    if line["border"] > line["border_by_chance"] or line["frame"] is None:
        facts.append(
            f"{line['border']:.0%} of the evidence for {line['class']} lies on the image's border or on blank padding "
            f"({line['border_by_chance']:.0%} would by chance)"
        )
    if line["frame"] is not None:
        facts.append(
            f"Swapping the outer frame for another class's takes away {line['frame']:.0%} of {line['class']}'s lead"
        )
    message = ". ".join(facts)
    message += (
        ". The model may be reading marks or framing instead of anatomy. Look at that class's prototypes; then train "
        "with --masks, crop the images, or reject those prototypes with `qpnet revise`."
    )
    return {"kind": "border-evidence", "message": message, "details": line}


def _most_confident_mistakes(dataset: Dataset, rows: np.ndarray, answers: Answers) -> np.ndarray:
    order = np.argsort(-answers.probabilities.max(1), kind="stable")
    return rows[order[answers.probabilities.argmax(1)[order] != dataset.labels[rows[order]]][:MISTAKES]]


def _roc_curves(dataset: Dataset, rows: np.ndarray, answers: Answers) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """With many classes, those of the least area."""
    sides = {name: (dataset.labels[rows] == c, answers.probabilities[:, c]) for c, name in enumerate(dataset.classes)}
    areas = {name: area for name, side in sides.items() if (area := metrics.auroc(*side)) is not None}
    shown = sorted(areas, key=areas.__getitem__)[:ROC_CLASSES]
    return {name: metrics.roc_curve(*sides[name]) for name in areas if name in shown}

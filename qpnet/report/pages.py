"""Fills the templates. A page is one file that asks nothing of the network, and all text in it is escaped."""

import functools
import html
import os
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import jinja2

import qpnet
from qpnet.explain.values import Explanation
from qpnet.network.catalogue import VARIANTS
from qpnet.report.numbers import number, p_value, percent, probability
from qpnet.report.pictures import Pictures, overlay_uri
from qpnet.settings import Settings, flag

EXPLANATION_OPENING = '<!doctype html><html lang="en" data-qpnet="explanations">'
TITLES = {name: variant.title for name, variant in VARIANTS.items()} | {"rules": "IF-THEN rules"}
PRIVATE_OPTIONS = "weights", "features", "cache_dir", "coordinator", "patient_pattern"


def _plot(*arguments: Any, **options: Any) -> str:
    from qpnet.report.plots import line_plot  # Matplotlib is slow to import, and explanations have no plot.

    return line_plot(*arguments, **options)


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("qpnet.report"), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {each.__name__: each for each in (percent, number, probability, p_value, overlay_uri)}
    environment.filters["file_name"] = lambda path: "/".join(path.replace(os.sep, "/").split("/")[-2:])
    environment.globals |= {"plot": _plot, "titles": TITLES, "version": qpnet.__version__}
    return environment


def render(template: str, **values: Any) -> str:
    return (
        _environment().get_template(template).render(picture=Pictures(), page=template.removesuffix(".html"), **values)
    )


def explanation_page(explanations: Sequence[Explanation], *, anonymous: bool = False) -> str:
    anonymous = anonymous or any(each.anonymous for each in explanations)
    synthetic = any(each.synthetic for each in explanations)
    return render("explanations.html", explanations=explanations, anonymous=anonymous, synthetic=synthetic)


def report_page(scores: dict[str, Any], settings: Settings, *, origin: str, **parts: Any) -> str:
    anonymous, given = settings.anonymous, asdict(settings)
    options = {
        flag(name): given[name] for name in settings.changed(list(given)) if not (anonymous and name in PRIVATE_OPTIONS)
    }
    # A note may quote files or patients, so a page that will be passed on has none of them.
    notes = [] if anonymous else scores["notes"]
    values = {"anonymous": anonymous, "synthetic": scores["synthetic"], "options": options, "notes": notes}
    return render("report.html", scores=scores, origin=None if anonymous else origin, **values, **parts)


def framed(page: str) -> str:
    """For a notebook, whose own styles the page must not touch."""
    return f'<iframe srcdoc="{html.escape(page)}" style="width:100%;height:46rem;border:0"></iframe>'

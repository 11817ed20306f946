import csv
import shutil

import numpy as np
import pytest

import qpnet
from qpnet.api import studies

MODELS = ["quasi", "protopnet", "np", "gen", "ps", "blackbox"]


@pytest.fixture(scope="module")
def study(phantoms, small, tmp_path_factory):
    folder = tmp_path_factory.mktemp("study")
    return folder, qpnet.study(phantoms, folder, models=MODELS, **small)


def test_a_study_has_every_model_and_tests_quasi_against_the_rest(study, run):
    folder, result = study
    assert [row["model"] for row in result["rows"]] == MODELS
    assert result["rows"][0]["confusion"] == run.confusion
    assert [(test["a"], test["b"]) for test in result["tests"]] == [
        ("quasi-tiny", f"{name}-tiny") for name in MODELS[1:]
    ]
    written = list(csv.DictReader((folder / "table1.csv").read_text().splitlines()))
    assert [float(line["accuracy"]) for line in written] == [row["accuracy"] for row in result["rows"]]
    assert f"{100 * run.accuracy:.2f}" in (folder / "table1.tex").read_text()
    assert "Ps-ProtoPNet" in (folder / "report.html").read_text()


@pytest.mark.parametrize(
    ("model", "other", "shape"),
    [("protopnet", None, (1, 1)), ("np", -1, (1, 1)), ("gen", None, (3, 3)), ("ps", -1, (3, 3))],
)
def test_each_variant_has_its_own_last_layer_and_its_points_still_add_up(study, phantoms, model, other, shape):
    loaded = qpnet.load(study[0] / "cells" / f"{model}-tiny-seed0")
    off_class = loaded.network.weights["last"][np.repeat(np.eye(3), 3, 0) == 0]
    assert loaded.network.architecture.shape == shape
    assert (off_class == other).all() if other else len(set(off_class)) > 1
    explanation = loaded.explain(phantoms / "clear" / "synthetic-clear-1.png")
    for name, logit in explanation.logits.items():
        assert sum(row.points for row in explanation.evidence if row.label == name) == pytest.approx(logit, abs=1e-4)


def test_a_second_study_keeps_finished_cells_and_survives_a_failed_one(
    study, phantoms, flags, cli, tmp_path, monkeypatch
):
    folder, trained, real = shutil.copytree(study[0], tmp_path / "study"), [], studies.fitter_for

    def fitter_for(dataset, settings, devices):
        trained.append((settings.model, settings.seed))
        if settings.model == "blackbox":
            raise RuntimeError("a fault")
        return real(dataset, settings, devices)

    monkeypatch.setattr(studies, "fitter_for", fitter_for)
    result = cli("study", phantoms, "--out", folder, "--models", "quasi,blackbox", "--seeds", 2, *flags)
    assert trained == [("quasi", 1), ("blackbox", 1)]
    assert ([row["runs"] for row in result["rows"]], list(result["failed"])) == ([2, 1], ["blackbox-tiny-seed1"])
    compared = cli("compare", *(folder / "cells" / f"quasi-tiny-seed{seed}" for seed in (0, 1)))
    assert result["rows"][0]["deviation"]["mcc"] == pytest.approx(
        np.std([row["mcc"] for row in compared["rows"]], ddof=1)
    )
    assert "--epochs was 3" in cli.refuses("study", phantoms, "--out", folder, *flags, "--epochs", 4)


def test_folds_test_every_image_once_and_other_splits_are_not_compared(run, phantoms, flags, cli, tmp_path):
    rules = "--max-conditions", 4, "--generations", 30, "--runs", 2
    result = cli("study", phantoms, "--out", tmp_path, "--models", "blackbox,rules", "--folds", 2, *flags, *rules)
    assert [np.sum(row["confusion"]) for row in result["rows"]] == [150, 150]
    assert "same items" in cli.refuses("compare", run.path, tmp_path / "cells" / "rules-seed0-fold1")


def test_the_audit_names_a_copied_image(phantoms, cli, tmp_path):
    assert cli("audit", phantoms)["findings"] == []
    data = shutil.copytree(phantoms, tmp_path / "data")
    shutil.copy(data / "clear" / "synthetic-clear-0.png", data / "clear" / "again.png")
    assert "duplicates" in cli.text("audit", data)

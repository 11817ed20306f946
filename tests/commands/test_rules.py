import csv
import shutil

import numpy as np
import pandas as pd
import pytest

import qpnet

QUICK = "--model", "rules", "--generations", 30, "--runs", 2


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"age": rng.integers(20, 90, 300), "ward": rng.choice(["a", "b", "c"], 300), "crp": rng.random(300)}
    )
    frame["label"] = np.where((frame.age > 55) & (frame.ward != "c"), "ill", "well")
    frame.loc[::17, "crp"] = np.nan
    frame.to_csv(path := tmp_path_factory.mktemp("table") / "patients.csv", index=False)
    return path


def test_rules_from_a_table_evaluate_predict_and_explain_like_a_network(table, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    trained = cli("train", table, *QUICK, "--baselines")
    assert trained["run"] == str(tmp_path / "runs" / "patients-rules")
    assert (trained["conditions"], trained["train_mcc"], len(trained["runs"]), len(trained["baselines"])) == (
        2,
        1,
        2,
        8,
    )
    assert all(cli("evaluate", trained["run"])[key] == trained[key] for key in ("confusion", "rules", "train_mcc"))
    assert "Size against MCC" in (tmp_path / trained["report"]).read_text()
    (tmp_path / "new.csv").write_text("ward;age;crp\na;80;0,5\nc;80;\nb;400;0,1\nz;30;0,2\n")
    answers = [(each["label"], each["unfamiliar"]) for each in cli("predict", trained["run"], "new.csv")["predictions"]]
    assert answers == [("ill", False), ("well", False), ("ill", True), ("well", True)]
    lines = cli("explain", trained["run"], "new.csv", "--out", "why.html")["explanations"][0]["lines"]
    assert {each["column"]: each["value"] for line in lines for each in line["conditions"]} == {"age": 80, "ward": "a"}
    assert "This line decides" in (tmp_path / "why.html").read_text()
    assert qpnet.load(trained["run"]).predict(pd.DataFrame({"age": [70], "ward": ["b"]}))[0].label == "ill"
    assert "rows/s" in cli.text("benchmark", trained["run"], "--seconds", 0)
    assert "--model rules" in cli.refuses("train", table)


def test_the_paper_recipe_reports_its_runs_and_its_recovery(table, cli, tmp_path):
    words = cli.text("train", table, *QUICK, "--recipe", "paper", "--out", tmp_path / "run")
    assert "Recovery decided" in words
    assert "2 runs" in words
    assert cli("evaluate", tmp_path / "run")["counts"] == {"train": 240, "validation": 0, "test": 60}


def test_rules_on_images_read_the_columns_that_features_writes(phantoms, cli, tmp_path):
    trained = cli("train", phantoms, *QUICK, "--max-conditions", 4, "--out", tmp_path / "run")
    assert cli("features", phantoms, "--out", tmp_path / "features.csv")["n"] == 150
    written = pd.read_csv(tmp_path / "features.csv")
    model = qpnet.load(tmp_path / "run")
    assert written.shape == (150, 65)
    assert [trained["classes"][label] for label in model.rules.predict(written)] == [
        each.label for each in model.predict(phantoms)
    ]


def test_rules_over_prototypes_inherit_the_split_and_outlive_the_network(run, phantoms, cli, tmp_path):
    network = shutil.copytree(run.path, tmp_path / "network")
    options = *QUICK, "--features", network, "--max-conditions", 4
    assert "cannot differ" in cli.refuses("train", phantoms, *options, "--test-share", 0.5, "--out", tmp_path / "other")
    images = sorted(phantoms.glob("*/*.png"))
    with open(tmp_path / "resplit.csv", "w", newline="") as file:
        csv.writer(file).writerows(
            [
                ("path", "label", "split"),
                *((p, p.parent.name, "test" if n % 2 else "train") for n, p in enumerate(images)),
            ]
        )
    assert "other side" in cli.refuses("train", tmp_path / "resplit.csv", *options, "--out", tmp_path / "other")
    trained = cli("train", phantoms, *options, "--seed", 9, "--out", tmp_path / "rules")
    shutil.rmtree(network)
    assert len(cli("compare", run.path, tmp_path / "rules")["tests"]) == 1
    assert cli("evaluate", tmp_path / "rules")["confusion"] == trained["confusion"]
    assert shows_patches((tmp_path / "rules" / "report.html").read_text())
    cli("explain", tmp_path / "rules", images[0], "--out", tmp_path / "why.html")
    assert "like it: similarity" in (tmp_path / "why.html").read_text()


def shows_patches(page):
    return "IF looks like" in page or "IF NOT like" in page

import csv
import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import qpnet
from qpnet.api.stages import backbone_flops
from qpnet.data.phantom import write_phantoms
from qpnet.network.architecture import Architecture
from qpnet.network.weights import random_backbone


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def assert_prototypes_are_real_patches(run):
    model = qpnet.load(run)
    seen = model.survey(model.items([prototype["source"] for prototype in run.prototypes], None))
    assert np.diag(seen.distances).max() < 1e-6
    assert [Path(prototype["source"]).parent.name for prototype in run.prototypes] == [
        p["class"] for p in run.prototypes
    ]


def test_a_run_learns_and_reports_what_the_interface_promises(run):
    assert run.accuracy > 0.6
    assert run.counts == {"train": 102, "validation": 18, "test": 30}
    assert np.sum(run.confusion) == run.n == 30
    assert set(run.per_class["clear"]) >= {"precision", "recall", "specificity", "f1", "auroc"}
    assert len({prototype["source"] for prototype in run.prototypes}) == 9
    assert run.report.stat().st_size > 10_000


def test_a_saved_prototype_is_at_distance_zero_from_its_source(run):
    assert_prototypes_are_real_patches(run)


def test_the_last_layer_never_moves(run):
    np.testing.assert_array_equal(qpnet.load(run).network.weights["last"], np.repeat(np.eye(3), 3, 0))


def test_a_moved_run_evaluates_to_the_same_scores_without_its_cache(run, cli, tmp_path):
    moved = shutil.copytree(run.path, tmp_path / "moved")
    again = cli("evaluate", moved, "--cache-dir", tmp_path / "cache")
    assert all(again[key] == run[key] for key in ("confusion", "auroc", "calibration_error", "counts", "prototypes"))


def test_the_chosen_model_is_the_best_on_validation_data(run, cli):
    best = min((line for line in run.history if line["model"]), key=lambda line: line["validation_loss"])
    kept = cli("evaluate", run.path, "--checkpoint", "best")
    assert (kept["split"], kept["mcc"], run.chosen_epoch) == ("validation", best["validation_mcc"], best["epoch"])
    assert cli("evaluate", run.path, "--split", "val")["confusion"] == kept["confusion"]
    assert "Choose best, last, " in cli.refuses("evaluate", run.path, "--checkpoint", "99")


def test_the_history_is_written_as_csv_and_for_tensorboard(run):
    from tensorboardX.proto.event_pb2 import Event

    lines = list(csv.DictReader((run.path / "history.csv").read_text().splitlines()))
    assert [float(line["train_loss"]) for line in lines] == [line["train_loss"] for line in run.history]
    data, events = next((run.path / "tensorboard").iterdir()).read_bytes(), []
    while data:  # Each record: its length, a checksum, the event, a checksum.
        size = int.from_bytes(data[:8], "little")
        events.append(Event.FromString(data[12 : 12 + size]))
        data = data[16 + size :]
    logged = [value.simple_value for event in events for value in event.summary.value if value.tag == "train/loss"]
    assert logged == pytest.approx([line["train_loss"] for line in run.history])


@pytest.mark.parametrize(
    "options", [{"recipe": "finetune", "keep": 1}, {"recipe": "paper", "prototype_shape": "2x3", "epochs": 1}]
)
def test_recipes_that_train_the_backbone_end_on_real_patches(run, phantoms, small, tmp_path, options):
    trained = qpnet.train(phantoms, tmp_path / "run", **small | options)
    assert_prototypes_are_real_patches(trained)
    last, frozen = qpnet.load(trained, "last").network.weights, qpnet.load(run).network.weights
    assert not np.array_equal(last["backbone"]["features.3"]["kernel"], frozen["backbone"]["features.3"]["kernel"])
    np.testing.assert_array_equal(last["last"], frozen["last"])
    kept = {path.name for path in (trained.path / "checkpoints").glob("epoch-*")}
    assert kept == {f"epoch-{trained.chosen_epoch}", f"epoch-{trained.history[-1]['epoch']}"}
    assert qpnet.evaluate(trained)["confusion"] == trained.confusion


def test_a_class_with_fewer_images_than_prototypes_keeps_to_its_own_patches(small, tmp_path):
    data = write_phantoms(tmp_path / "data", 20, 64, 1)
    for path in sorted((data / "dense-lobe").iterdir())[5:]:
        path.unlink()
    trained = qpnet.train(data, tmp_path / "run", **small | {"prototypes": 10})
    assert len({prototype["source"] for prototype in trained.prototypes}) == len(trained.prototypes) == 9
    assert_prototypes_are_real_patches(trained)


def test_prototypes_come_from_different_patients_and_scores_follow_patients_and_columns(phantoms, flags, cli, tmp_path):
    images = sorted(phantoms.glob("*/*.png"))
    lines = [f"{path},{path.parent.name},p{number // 5},{'AB'[number % 2]}" for number, path in enumerate(images)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,patient,site", *lines]))
    trained = cli("train", tmp_path / "list.csv", "--out", tmp_path / "run", *flags)
    assert len({images.index(Path(prototype["source"])) // 5 for prototype in trained["prototypes"]}) == 9
    scored = cli("evaluate", tmp_path / "run", "--by", "Site", "--out", tmp_path / "each.csv")
    each = list(csv.DictReader((tmp_path / "each.csv").read_text().splitlines()))
    at_a = [line["label"] == line["predicted"] for line in each if images.index(Path(line["path"])) % 2 == 0]
    assert scored["by"]["site"]["A"]["accuracy"] == np.mean(at_a)
    assert (scored["intervals"]["by"], scored["patients"]["n"]) == ("patient", len({line["patient"] for line in each}))
    assert "did not write" in cli.refuses("evaluate", tmp_path / "run", "--out", tmp_path / "list.csv")


def test_other_data_is_scored_without_the_images_that_were_trained_on(run, phantoms, cli):
    assert cli("evaluate", run.path, phantoms)["confusion"] == run.confusion
    assert cli("evaluate", run.path, phantoms, "--include-seen", "--classes", "patchy-haze,clear")["n"] == 100


def test_the_shape_is_searched_on_validation_data(phantoms, small, tmp_path, monkeypatch):
    monkeypatch.setattr("qpnet.training.shapes.SIDES", (1, 2))
    trained = qpnet.train(phantoms, tmp_path / "run", **small | {"prototype_shape": "auto", "epochs": 1})
    assert sorted(line["shape"] for line in trained.shapes) == [[1, 2], [2, 1], [2, 2]]
    assert trained.prototype_shape == min(trained.shapes, key=lambda line: line["validation_loss"])["shape"]


def test_flags_win_over_the_config_file_even_at_their_defaults(cli, tmp_path, monkeypatch):
    (tmp_path / "options.toml").write_text('seed = 4\nbatch-size = 8\nclasses = ["a", "b"]\nanchor = false')
    seen = []

    def train(data, out, config, **options):
        seen.append(qpnet.Settings.of(options, config))
        raise qpnet.UserError("enough")

    monkeypatch.setattr(qpnet, "train", train)
    cli.refuses("train", "demo", "--config", tmp_path / "options.toml", "--seed=0", "--anchor", "--weights", "None")
    assert (seen[0].seed, seen[0].batch_size, seen[0].classes, seen[0].anchor, seen[0].weights) == (
        0,
        8,
        ("a", "b"),
        True,
        "None",
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--prototype-shape", "9x2"], "does not fit"),
        (["--prototype-shape", "big"], "must be HxW"),
        (["--epocs", "3"], "--epocs"),
        (["--classes", "clear"], "clear"),
        (["--backbone", "resnet19"], "--backbone must be one of"),
        (["--recipe", "list"], "has the recipes"),
        (["--max-conditions", "4"], "--model rules"),
        (["--weights", "absent.safetensors"], "no such file"),
        (["--config", "absent.toml"], "absent.toml"),
        (["--batch-size", "0"], "--batch-size"),
    ],
)
def test_a_mistaken_option_gets_one_message_and_writes_nothing(phantoms, flags, cli, tmp_path, arguments, message):
    assert message in cli.refuses("train", phantoms, "--out", tmp_path / "run", *flags, *arguments)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("options", "message"),
    [({"epocs": 1}, "Did you mean epochs"), ({"epochs": "3"}, "whole number"), ({"stride": 4}, "8, 16, 32")],
)
def test_python_options_are_checked_too(options, message):
    with pytest.raises(qpnet.UserError, match=message):
        qpnet.train("demo", **options)


def test_bad_data_gets_one_message_and_writes_nothing(phantoms, flags, cli, tmp_path):
    (tmp_path / "empty").mkdir()
    assert "empty" in cli.refuses("train", tmp_path / "empty", "--out", tmp_path / "run", *flags)
    data = shutil.copytree(phantoms, tmp_path / "data")
    (data / "clear" / "torn.png").write_bytes(next(data.glob("clear/*.png")).read_bytes()[:200])
    assert "torn.png" in cli.refuses("train", data, "--out", tmp_path / "run", *flags)
    assert "inside the data" in cli.refuses("train", data, "--out", data / "run", *flags)
    assert not (tmp_path / "run").exists()


def test_a_finished_run_and_a_users_own_folder_are_never_overwritten(run, phantoms, flags, cli, tmp_path):
    (tmp_path / "data.json").write_text("mine")
    before = contents(run.path) | contents(tmp_path)
    assert "finished run" in cli.refuses("train", phantoms, "--out", run.path, *flags)
    assert "not a run" in cli.refuses("train", phantoms, "--out", tmp_path, *flags)
    assert contents(run.path) | contents(tmp_path) == before


def test_a_newer_format_is_refused(run, cli, tmp_path):
    header = shutil.copytree(run.path, tmp_path / "run") / "run.json"
    header.write_text(json.dumps(json.loads(header.read_text()) | {"format": 99}))
    assert "newer qpnet" in cli.refuses("evaluate", tmp_path / "run")


def test_help_and_the_data_package_do_not_import_jax():
    code = "import sys, qpnet.data.loading, qpnet.cli; qpnet.cli.main(['--help']); sys.exit('jax' in sys.modules)"
    assert (
        "benchmark" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    )


def test_the_benchmark_counts_resnet_18s_published_products():
    architecture = Architecture("resnet18", 32, 224, 2, 1, (1, 1), 8, 1, True, False)
    assert backbone_flops(architecture, random_backbone("resnet18", 32)) == pytest.approx(2 * 1.81e9, rel=0.01)


def test_the_benchmark_times_the_chosen_stages(run, cli, tmp_path):
    sizes = "--backbone", "tiny", "--image-size", 64, "--seconds", 0
    result = cli("benchmark", *sizes, "--stages", "pipeline,backbone,finetune", "--trace", tmp_path)
    assert [stage["name"] for stage in result["stages"]] == ["input pipeline", "backbone", "training step, finetune"]
    assert result["stages"][1]["share_of_peak"] > 0
    assert result["limit"] in ("input", "compute")
    assert list(tmp_path.rglob("*.pb"))
    assert "explanation" in cli.text("benchmark", run.path, "--seconds", 0)

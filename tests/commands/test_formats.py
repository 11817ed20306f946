"""Run folders that released versions wrote stay in tests/formats, untouched. Every later version has to open them."""

import json
import shutil
from pathlib import Path

import pytest

from qpnet.runs.folder import FORMAT

FORMATS = Path(__file__).parent.parent / "formats"


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
@pytest.mark.parametrize("kind", ["network", "rules"])
def test_a_released_run_folder_still_opens_whole(version, kind, cli, tmp_path):
    folder = shutil.copytree(FORMATS / str(version), tmp_path / "copy")
    run, images, stored = folder / kind, folder / "images", json.loads((folder / kind / "scores.json").read_text())
    expected = json.loads((folder / f"{kind}.json").read_text())
    predictions = cli("predict", run, images)["predictions"]
    assert {Path(each["path"]).name: pytest.approx(each["probabilities"], abs=0.02) for each in predictions} == expected
    explained = cli("explain", run, predictions[0]["path"], "--out", tmp_path / "page.html")["explanations"][0]
    assert explained["evidence" if kind == "network" else "lines"]
    assert cli("evaluate", run, images)["counts"]["train"] == stored["counts"]["train"]
    assert cli("compare", folder / "network", folder / "rules")["rows"][kind == "rules"]["mcc"] == stored["mcc"]
    if kind == "network":
        assert cli("evaluate", run, images, "--checkpoint", "best")["checkpoint"] == f"epoch-{stored['chosen_epoch']}"

"""Whole commands, with their start-up and compilation.

One pass is the time that plain PyTorch takes to run the whole backbone over all the images once. Cold means that the
weights are on disk, and the caches of images, maps and compiled programs are empty.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from safetensors.torch import save_file

from benchmarks import peer
from benchmarks.agreement import agreements
from benchmarks.networks import PEER_BATCH, repeated
from qpnet.api.throughput import timed
from qpnet.data.phantom import write_phantoms


def run(cache: Path, *arguments: Any) -> tuple[float, float, str]:
    """The command's seconds, its peak memory beyond mapped files in GB, and its output."""
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        start, peak = time.perf_counter(), 0
        command = [sys.executable, "-m", "qpnet", *map(str, arguments)]
        process = psutil.Popen(command, stdout=output, stderr=errors, env=os.environ | {"QPNET_CACHE": str(cache)})
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - getattr(memory, "shared", 0))
            time.sleep(0.02)
        seconds = time.perf_counter() - start
        output.seek(0), errors.seek(0)
        if process.returncode:
            raise subprocess.SubprocessError(f"{' '.join(command)} failed:\n{errors.read()}")
        return seconds, peak / 1e9, output.read()


def comparisons(data: str | None, scratch: Path) -> Iterator[dict[str, Any]]:
    """The default job on `data`; without it, on 1,203 phantoms with random weights, which need no download."""
    model, options = peer.seeded_model("resnet18"), []
    if data is None:
        data, options = str(write_phantoms(scratch / "phantoms", 401, 224, 0)), ["--weights", scratch / "w.safetensors"]
        save_file(model.state_dict(), options[1])
    backbone, cache = peer.Backbone(model, 32).to(peer.DEVICE), scratch / "cache"
    pixels = torch.zeros(PEER_BATCH, 1, 224, 224, dtype=torch.uint8, device=peer.DEVICE).random_()
    call, count = repeated(lambda: backbone(pixels, peer.Form("plain")), PEER_BATCH)

    def row(work: str, seconds: float, note: str = "") -> dict[str, Any]:
        return {"work": work, "ours": seconds, "unit": "s", "note": note}

    for number, (work, more) in enumerate(
        (("train, cold", []), ("train again with other head settings", ["--prototypes", 8]))
    ):
        before = timed(call, 3)[1]
        seconds, memory, output = run(
            cache, "train", data, "--out", scratch / f"run{number}", "--json", *options, *more
        )
        result = json.loads(output)
        images = sum(result["counts"].values())
        one_pass = images * (before + timed(call, 3)[1]) / 2 / count
        note = f"{seconds / one_pass:.2f} passes over {images:,} images; {memory:.1f} GB; "
        note += f"test accuracy {result['accuracy']:.1%}, MCC {result['mcc']:.3f}"
        yield row(work, seconds, note) | {"peer": "one plain pass", "theirs": one_pass, "ratio": one_pass / seconds}

    image, folder = result["prototypes"][0]["source"], scratch / "run0"
    commands = {
        "--help": ["--help"],
        "predict, one image": ["predict", folder, image],
        "explain, one image": ["explain", folder, image, "--out", scratch / "page.html"],
        "evaluate": ["evaluate", folder],
    }
    for work, arguments in commands.items():
        first, *later = (run(cache, *arguments)[0] for _ in range(2 if peer.DEVICE.type == "cuda" else 4))
        yield row(f"{work}, warm", statistics.median(later), f"first call {first:.1f} s")
    yield from agreements(folder, data, cache)

import json
import os
import subprocess
import sys

import pytest

import qpnet
from qpnet.cli import main
from qpnet.data.phantom import write_phantoms

# Small enough to train in seconds. Tests that share these sizes also share their compiled programs.
SMALL = {"backbone": "tiny", "image_size": 64, "stride": 8, "depth": 16, "prototypes": 3, "epochs": 3, "batch_size": 16}


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QPNET_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Tests start processes, which share any GPU.
        yield


@pytest.fixture(scope="session")
def small():
    return SMALL | {"precision": "float32"}


@pytest.fixture(scope="session")
def flags(small):
    return [word for name, value in small.items() for word in (f"--{name.replace('_', '-')}", str(value))]


@pytest.fixture(scope="session")
def phantoms(tmp_path_factory):
    return write_phantoms(tmp_path_factory.mktemp("phantoms"), 50, 96, 0, masks=True)


@pytest.fixture(scope="session")
def run(phantoms, small, tmp_path_factory):
    return qpnet.train(phantoms, tmp_path_factory.mktemp("runs") / "quasi", **small)


@pytest.fixture
def cli(capsys):
    """Runs a command in this process. `cli` gives its JSON, `cli.text` its words, and `cli.refuses` its message."""

    def call(status, *arguments):
        capsys.readouterr()
        try:
            code = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            code = stop.code
        captured = capsys.readouterr()
        assert code == status, captured.err
        return captured

    def as_json(*arguments):
        return json.loads(call(0, *arguments, "--json").out)

    as_json.text = lambda *arguments: call(0, *arguments).out
    as_json.refuses = lambda *arguments: call(2, *arguments).err
    return as_json


@pytest.fixture(scope="session")
def spawn():
    """Starts a command in a process of its own, on that many simulated CPU devices."""

    def start(*arguments, devices=1, **environment):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": str(devices)} | environment
        command = [sys.executable, "-m", "qpnet", *map(str, arguments)]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    return start

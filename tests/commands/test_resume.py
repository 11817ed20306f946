import errno
import json
import os
import signal
import socket
import time

import chex
import numpy as np
import pytest

import qpnet
from qpnet.api import network_training
from qpnet.runs import networks
from qpnet.runs.folder import RunFolder
from qpnet.training import loop

KILLS = int(os.environ.get("QPNET_TEST_KILLS", "3"))


def finish(process):
    out, err = process.communicate(timeout=300)
    assert process.returncode == 0, err
    return json.loads(out or "null"), err


def weights(run):
    return qpnet.load(run).network.weights


def stop_at(monkeypatch, count, action):
    """Does something before the step of that number."""
    real, calls = loop.compiled_step, iter(range(1, 10**6))

    def step(*arguments, whole):
        if next(calls) == count:
            action()
        return real(whole)(*arguments)

    monkeypatch.setattr(loop, "compiled_step", lambda whole: lambda *arguments: step(*arguments, whole=whole))


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_saves_mid_epoch_and_the_same_command_resumes_exactly(
    run, phantoms, small, flags, cli, tmp_path, monkeypatch, number
):
    stop_at(monkeypatch, run_steps(2) + 7, lambda: signal.raise_signal(number))
    with pytest.raises(KeyboardInterrupt, match="saved"):
        qpnet.train(phantoms, tmp_path, **small)
    assert networks.load_progress(tmp_path).step == 7
    assert cli("evaluate", tmp_path, "--checkpoint", "last")["split"] == "validation"
    assert "not finished" in cli.refuses("predict", tmp_path, phantoms)
    assert "--depth was 16 and is now 8" in cli.refuses("train", phantoms, "--out", tmp_path, *flags, "--depth", 8)
    assert qpnet.train(phantoms, tmp_path, **small).prototypes == run.prototypes
    chex.assert_trees_all_close(weights(tmp_path), weights(run), atol=0 if "cpu" in run.devices else 1e-2, rtol=0)


def run_steps(epochs):
    """The steps of the warm start and that many epochs, on a small data set."""
    from qpnet.training.recipes import LEAST_STEPS, WARM_STEPS

    return WARM_STEPS[0] + epochs * LEAST_STEPS["frozen"]


def test_a_full_disk_or_device_stops_with_the_remedy_and_loses_nothing(
    run, phantoms, flags, cli, tmp_path, monkeypatch
):
    command = "train", phantoms, "--out", tmp_path, *flags

    def exhaust():
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 1 bytes.")

    def fill_disk(path, _):
        (path / "half").mkdir(parents=True)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        stop_at(patch, run_steps(1) + 3, exhaust)
        assert "--accumulate" in cli.refuses(*command)
    with monkeypatch.context() as patch:
        patch.setattr(networks, "save_arrays", fill_disk)
        assert "disk is full" in cli.refuses(*command)
    assert networks.load_progress(tmp_path).epoch == 2
    assert cli(*command)["prototypes"] == run.prototypes


def test_a_loss_that_turns_nan_stops_the_run(phantoms, flags, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(network_training, "SAVE_SECONDS", 0)
    assert "--learning-rate" in cli.refuses("train", phantoms, "--out", tmp_path, *flags, "--learning-rate", "1e38")
    saved = networks.load_progress(tmp_path)
    assert saved is None or np.isfinite(saved.state.weights["added"]["first"]["kernel"]).all()


def test_two_processes_cannot_write_one_run_and_changed_data_is_named(run, phantoms, flags, cli, tmp_path):
    source = RunFolder.open(run)
    other = source.data | {"labels": source.data["labels"][::-1]}
    with RunFolder(tmp_path).writing(source.settings, other, source.header["origin"]):
        assert "Another process" in cli.refuses("train", phantoms, "--out", tmp_path, *flags)
    assert "labels changed" in cli.refuses("train", phantoms, "--out", tmp_path, *flags)


@pytest.fixture(scope="module")
def undisturbed(phantoms, flags, spawn, tmp_path_factory):
    """The command, its run on one CPU device, how long that took, and a cache that holds only compiled programs."""
    folder = tmp_path_factory.mktemp("undisturbed")
    command = (
        "train",
        phantoms,
        *flags,
        "--recipe",
        "finetune",
        "--epochs",
        1,
        "--batch-size",
        15,
        "--optimizer",
        "sgd",
        "--json",
    )
    result, _ = finish(spawn(*command, "--out", folder / "run"))
    return command, folder / "run", result


def test_a_run_killed_at_random_moments_resumes_to_the_same_model(undisturbed, spawn, tmp_path):
    command, expected, _ = undisturbed
    shared = {"JAX_COMPILATION_CACHE_DIR": os.path.join(os.environ["QPNET_CACHE"], "compiled")}
    landmarks, rng = (
        ["cache/*", "run/run.json", "run/resume/at-*", "run/checkpoints/.*", "run/resume/at-00003*"],
        np.random.default_rng(0),
    )
    for number, chosen in enumerate(np.array_split(np.resize(rng.permutation(5), KILLS), -(-KILLS // 3))):
        place = tmp_path / str(number)
        arguments = *command, "--out", place / "run", "--cache-dir", place / "cache"
        for landmark in sorted(chosen):
            process = spawn(*arguments, **shared)
            while process.poll() is None and not any(place.glob(landmarks[landmark])):
                time.sleep(0.005)
            time.sleep(rng.exponential(0.1))
            process.kill()
            _, err = process.communicate()
            assert process.returncode == -signal.SIGKILL, err
        finish(spawn(*arguments, **shared))
        chex.assert_trees_all_equal(weights(place / "run"), weights(expected))


def assert_same_within_rounding(result, folder, undisturbed):
    assert result["prototypes"] == undisturbed[2]["prototypes"]
    assert (result["counts"], result["confusion"]) == (undisturbed[2]["counts"], undisturbed[2]["confusion"])
    chex.assert_trees_all_close(
        *(qpnet.load(each, "last").network.weights for each in (folder, undisturbed[1])), atol=1e-3
    )


def test_a_run_begun_on_four_devices_resumes_on_two_and_on_one(undisturbed, spawn, tmp_path):
    command = *undisturbed[0], "--out", tmp_path
    for devices, landmark in (4, "resume/at-00002*"), (2, "resume/at-00002-*[1-9]*"):
        process = spawn(*command, devices=devices)
        assert f"{devices} × cpu" in process.stderr.readline()
        if devices == 4:
            while process.poll() is None and not any(tmp_path.glob(landmark)):
                time.sleep(0.005)
        else:
            next(line for line in process.stderr if "Resuming" in line)
            time.sleep(0.3)
        process.terminate()
        assert "Stopped and saved" in process.communicate()[1]
    result, err = finish(spawn(*command))
    assert "Resuming" in err
    assert_same_within_rounding(result, tmp_path, undisturbed)


def test_two_processes_over_loopback_match_one_device(undisturbed, spawn, tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        hosts = "--coordinator", f"127.0.0.1:{free.getsockname()[1]}", "--processes", 2
    processes = [spawn(*undisturbed[0], "--out", tmp_path / f"host{n}", *hosts, "--process-id", n) for n in (0, 1)]
    try:
        (result, err), (silence, _) = map(finish, processes)
    finally:
        for process in processes:
            process.kill()
    assert "2 × cpu on 2 hosts" in err
    assert silence is None
    assert not (tmp_path / "host1").exists()
    assert_same_within_rounding(result, tmp_path / "host0", undisturbed)

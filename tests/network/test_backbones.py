import json
import zlib
from pathlib import Path

import chex
import huggingface_hub
import jax
import numpy as np
import pytest
from safetensors.numpy import save_file

from qpnet.errors import UserError
from qpnet.network.backbones import Backbone
from qpnet.network.catalogue import BACKBONES
from qpnet.network.convolution import convolve, cpu_kernel
from qpnet.network.weights import (
    KERNEL_SIZE,
    balanced,
    from_timm,
    layer_shapes,
    load_backbone,
    random_backbone,
    timm_names,
)
from qpnet.training.devices import Devices
from qpnet.training.encoder import Encoder

RECORDED = Path(__file__).with_name("timm_maps.json")
PIXELS = np.random.default_rng(0).integers(0, 256, (1, 64, 64, 3), np.uint8)
REAL = [name for name in BACKBONES if name != "tiny"]


def seeded_tensors(backbone):
    """A state dict in timm's names and layout, each tensor drawn from its name."""
    tensors = {}
    for name, layer in layer_shapes(backbone, 32).items():
        for key in timm_names(name, layer):
            rng = np.random.default_rng(zlib.crc32(key.encode()))
            if key == f"{name}.weight" and "kernel" in layer:
                height, width, inputs, outputs = layer["kernel"].shape
                drawn = rng.random((outputs, inputs, height, width), np.float32) - 0.5
                tensors[key] = drawn * np.float32((20 / drawn[0].size) ** 0.5)
            else:
                low, high = (0.5, 1.0) if key.endswith(("weight", "running_var")) else (-0.2, 0.2)
                tensors[key] = np.float32(rng.uniform(low, high, layer["bias"].shape))
    return tensors


def probes(maps):
    """A few random projections, each of which depends on every value."""
    return np.random.default_rng(1).standard_normal((8, maps.size)) @ np.asarray(maps, np.float64).ravel()


def our_maps(backbone, stride, tensors):
    weights = from_timm(backbone, stride, set(tensors), tensors.__getitem__)
    with jax.default_matmul_precision("highest"):
        return jax.jit(Backbone(backbone, stride).apply)({"params": weights}, PIXELS)


@pytest.mark.parametrize(
    ("backbone", "stride"), [(name, 32) for name in REAL] + [("resnet18", 16), ("vgg16", 8), ("densenet121", 8)]
)
def test_maps_match_those_recorded_from_timm(backbone, stride):
    """`python tests/network/test_backbones.py` records them, and needs timm."""
    maps, expected = (
        our_maps(backbone, stride, seeded_tensors(backbone)),
        json.loads(RECORDED.read_text())[f"{backbone}/{stride}"],
    )
    np.testing.assert_allclose(probes(maps), expected, atol=1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("backbone", ["resnet50", "vgg19", "densenet161", "tiny"])
def test_the_catalogue_knows_the_maps_shape(backbone):
    spec = BACKBONES[backbone]
    for stride, size in (8, 50), (16, 99), (32, 224):
        image = jax.ShapeDtypeStruct((1, size, size, 1), np.uint8)
        maps = jax.eval_shape(Backbone(backbone, stride).apply, {"params": layer_shapes(backbone, stride)}, image)
        assert maps.shape == (1, spec.cells(size, stride), spec.cells(size, stride), spec.channels(stride))


@pytest.mark.parametrize(
    ("images", "side", "stride"),
    [((2, 6, 6), 3, 1), ((3, 7, 5), 3, 1), ((2, 7, 6), 3, 2), ((2, 5, 6), 1, 2), ((2, 8, 9), 7, 2)],
)
def test_the_cpu_forms_and_their_gradients_match_the_plain_convolution(images, side, stride):
    rng = np.random.default_rng(0)
    x, kernel, weights = (
        rng.standard_normal(shape, np.float32) for shape in ((*images, 64), (side, side, 64, 65), (*images, 65))
    )

    def plain(x, kernel):
        padding, axes = [(side // 2,) * 2] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(x, kernel, (stride, stride), padding, dimension_numbers=axes)

    def results(function):
        def total(x, kernel):
            y = function(x, kernel)
            return (y * weights[:, ::stride, ::stride]).sum(), y

        with jax.default_matmul_precision("highest"):
            return jax.jit(jax.grad(total, (0, 1), has_aux=True))(x, kernel)

    expected = results(plain)
    chex.assert_trees_all_close(results(lambda x, k: convolve(x, cpu_kernel(k, stride), stride)), expected, atol=1e-3)
    chex.assert_trees_all_close(results(lambda x, k: convolve(x, k, stride)), expected, atol=1e-3)


def test_this_devices_fast_path_gives_the_plain_float32_maps():
    weights, devices = random_backbone("resnet18", 8), Devices.find()
    pixels = np.random.default_rng(0).integers(0, 256, (3 * len(devices.members), 40, 40, 1), np.uint8)
    with jax.default_matmul_precision("highest"):
        plain = jax.jit(Backbone("resnet18", 8).apply)({"params": weights}, pixels)
    fast = np.float32(Encoder("resnet18", 8, weights, devices)(pixels))
    assert np.linalg.norm(fast - plain) / np.linalg.norm(plain) < (1e-3 if devices.precision == "float32" else 3e-2)


def test_balancing_brings_kernels_to_one_size_and_keeps_the_maps():
    weights = random_backbone("resnet18", 8)
    weights["layer1.0.conv1"]["kernel"] *= 10
    weights["layer1.1.conv1"]["kernel"] *= 0
    even, maps = balanced(weights), jax.jit(Backbone("resnet18", 8).apply)
    sizes = {name: np.sqrt(np.square(layer["kernel"]).mean()) for name, layer in even.items()}
    assert sizes == pytest.approx(dict.fromkeys(weights, KERNEL_SIZE) | {"layer1.1.conv1": 0}, rel=1e-4)
    with jax.default_matmul_precision("highest"):
        before, after = maps({"params": weights}, PIXELS), maps({"params": even}, PIXELS)
    np.testing.assert_allclose(after, before, atol=1e-5 * before.max())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors: tensors.pop("layer2.0.bn1.running_var"), "missing"),
        (lambda tensors: tensors.update({"layer1.2.conv1.weight": np.zeros(1, np.float32)}), "no place"),
        (lambda tensors: tensors.update({"conv1.weight": np.zeros((64, 1, 7, 7), np.float32)}), "another shape"),
    ],
)
def test_weights_that_do_not_fit_are_refused(tmp_path, change, message):
    tensors = seeded_tensors("resnet18") | {"fc.bias": np.zeros(9, np.float32)}
    change(tensors)
    save_file(tensors, tmp_path / "w.safetensors")
    with pytest.raises(UserError, match=message):
        load_backbone("resnet18", 16, str(tmp_path / "w.safetensors"))


def test_without_a_network_the_message_says_how_to_pass_a_file(monkeypatch):
    def offline(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", offline)
    with pytest.raises(UserError, match="--weights FILE"):
        load_backbone("resnet18", 16, None)


if __name__ == "__main__":
    import timm
    import torch

    from benchmarks import peer

    recorded = {}
    for backbone in REAL:
        model, tensors = timm.create_model(backbone).eval(), seeded_tensors(backbone)
        assert not model.load_state_dict({k: torch.tensor(v) for k, v in tensors.items()}, strict=False).unexpected_keys
        for stride in 8, 16, 32:
            with torch.no_grad():
                maps = (
                    peer.Backbone(model, stride)(peer.channels_first(PIXELS), peer.Form("plain"))
                    .permute(0, 2, 3, 1)
                    .numpy()
                )
            recorded[f"{backbone}/{stride}"] = [float(f"{value:.8g}") for value in probes(maps)]
            print(backbone, stride, np.abs(our_maps(backbone, stride, tensors) - maps).max() / np.abs(maps).max())
    RECORDED.write_text("{\n" + ",\n".join(f'  "{key}": {values}' for key, values in recorded.items()) + "\n}\n")


def test_a_batch_taken_in_groups_gives_the_plain_maps(monkeypatch):
    monkeypatch.setattr("qpnet.network.convolution.GROUP_CELLS", 200)
    variables = {"params": random_backbone("resnet18", 8)}
    pixels = np.random.default_rng(0).integers(0, 256, (4, 36, 36, 3), np.uint8)
    with jax.default_matmul_precision("highest"):
        plain, fast = (jax.jit(Backbone("resnet18", 8, for_cpu=cpu).apply)(variables, pixels) for cpu in (False, True))
    assert np.linalg.norm(fast - plain) / np.linalg.norm(plain) < 1e-5

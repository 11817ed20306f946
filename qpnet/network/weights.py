"""A backbone's starting weights: timm's, from the Hugging Face hub or a safetensors file, or seeded random ones."""

import functools
import hashlib
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
from safetensors import SafetensorError, safe_open

from qpnet.errors import UserError, require
from qpnet.network.backbones import Backbone
from qpnet.network.catalogue import BACKBONES

Weights = dict[str, Any]
NORM_EPSILON = 1e-5
KERNEL_SIZE = 0.03  # The usual root mean square of a kernel among torchvision's ImageNet weights.
CLASSIFIER = re.compile(r"(fc|head|classifier|pre_logits)\.|.*\.num_batches_tracked$")
NORM_PARTS = ("weight", "bias", "running_mean", "running_var")


@functools.cache
def layer_shapes(backbone: str, stride: int) -> Weights:
    image = jax.ShapeDtypeStruct((1, 32, 32, 3), np.uint8)
    return jax.eval_shape(lambda x: Backbone(backbone, stride).init(jax.random.key(0), x), image)["params"]


def load_backbone(backbone: str, stride: int, source: str | None) -> Weights:
    source = source or BACKBONES[backbone].weights
    if source.lower() == "none":
        return random_backbone(backbone, stride)
    path = _locate(source)
    try:
        with safe_open(path, framework="numpy") as file:
            return from_timm(backbone, stride, set(file.keys()), file.get_tensor)
    except (SafetensorError, OSError) as error:
        raise UserError(f"--weights {source} is not a safetensors file ({error}).") from error


def _locate(source: str) -> Path:
    if Path(source).expanduser().is_file():
        return Path(source).expanduser()
    is_name = re.fullmatch(r"\w[\w.-]*/[\w.-]+", source) and not source.endswith((".safetensors", ".pt", ".pth"))
    require(is_name, f"--weights {source}: no such file. Give a safetensors file, a Hugging Face name or 'none'.")
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(source, "model.safetensors")
    try:
        return Path(cached if isinstance(cached, str) else huggingface_hub.hf_hub_download(source, "model.safetensors"))
    except Exception as error:  # The hub raises its HTTP client's own errors, which differ between its releases.
        raise UserError(
            f"Could not download the weights {source} ({type(error).__name__}). On a machine with a network, fetch "
            f"https://huggingface.co/{source}/resolve/main/model.safetensors and pass it as --weights FILE."
        ) from error


def _norm_after(convolution: str) -> str:
    for pattern, norm in (r"features.conv0$", "features.norm0"), (r"(denselayer\d+).conv1$", r"\1.norm2"):
        convolution = re.sub(pattern, norm, convolution)
    return convolution.replace("conv", "bn").replace("downsample.0", "downsample.1")


def timm_names(name: str, layer: Weights) -> list[str]:
    """The tensors that make up one of our layers: its kernel, if any, then its bias or its batch norm."""
    if "kernel" not in layer:
        return [f"{name}.{part}" for part in NORM_PARTS]
    if "scale" in layer:
        return [f"{name}.weight", *(f"{_norm_after(name)}.{part}" for part in NORM_PARTS)]
    return [f"{name}.weight", f"{name}.bias"][: len(layer)]


def from_timm(backbone: str, stride: int, names: set[str], read: Callable[[str], np.ndarray]) -> Weights:
    """Every tensor has to belong to the architecture; those beyond the cut, and the classifier, are not read."""
    wrong = f"The weights do not fit --backbone {backbone}"
    layers = layer_shapes(backbone, stride)
    missing = sorted({key for item in layers.items() for key in timm_names(*item)} - names)
    require(not missing, f"{wrong}: {len(missing)} tensors are missing, such as {missing[:3]}.")
    known = {key for item in layer_shapes(backbone, 32).items() for key in timm_names(*item)}
    unmapped = sorted(key for key in names - known if not CLASSIFIER.match(key))
    require(not unmapped, f"{wrong}: {len(unmapped)} tensors have no place in it, such as {unmapped[:3]}.")

    weights: Weights = {}
    for name, layer in layers.items():
        tensors = [read(key).astype(np.float32) for key in timm_names(name, layer)]
        found = {"kernel": np.moveaxis(tensors.pop(0).T, (0, 1), (1, 0)).copy()} if "kernel" in layer else {}
        if "scale" in layer:
            gain, bias, mean, variance = tensors
            found["scale"] = gain / np.sqrt(variance + NORM_EPSILON)
            found["bias"] = bias - mean * found["scale"]
        elif tensors:
            found["bias"] = tensors[0]
        require(all(found[part].shape == layer[part].shape for part in layer), f"{wrong}: {name} has another shape.")
        weights[name] = found
    return weights


def balanced(weights: Weights) -> Weights:
    """The same function, with each kernel that a batch norm follows brought to one size.

    Such a kernel's size is arbitrary, and differs tenfold between published weights. No one learning rate would suit.
    """

    def balance(layer: Weights) -> Weights:
        if not {"kernel", "scale"} <= set(layer):
            return layer
        factor = np.sqrt(np.square(layer["kernel"]).mean()) / KERNEL_SIZE or np.float32(1)
        return layer | {"kernel": layer["kernel"] / factor, "scale": layer["scale"] * factor}

    return {name: balance(layer) for name, layer in weights.items()}


def he_normal(rng: np.random.Generator, shape: tuple[int, ...]) -> np.ndarray:
    return rng.standard_normal(shape, np.float32) * np.float32(np.sqrt(2 / np.prod(shape[:-1])))


def random_backbone(backbone: str, stride: int) -> Weights:
    """The same for every run, like downloaded weights, so that runs share their cached maps."""
    rng = np.random.default_rng(0)
    spec = BACKBONES[backbone]
    last = {1: ".conv2", 4: ".conv3"}[spec.width] if spec.family == "resnet" else None

    def draw(layer: str, part: str, shape: tuple[int, ...]) -> np.ndarray:
        if part == "kernel":
            return he_normal(rng, shape)
        # With fixed statistics nothing rescales a residual sum, so each branch starts small.
        scale = sum(spec.blocks) ** -0.5 if last and layer.endswith(last) else 1.0
        return np.full(shape, scale if part == "scale" else 0.0, np.float32)

    layers = layer_shapes(backbone, stride)
    return {name: {part: draw(name, part, leaf.shape) for part, leaf in layers[name].items()} for name in layers}


def fingerprint(weights: Weights) -> str:
    digest = hashlib.sha256()
    for leaf in jax.tree.leaves(weights):
        digest.update(np.ascontiguousarray(leaf).data)
    return digest.hexdigest()[:32]

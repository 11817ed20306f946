"""The same Quasi-ProtoPNet written plainly in PyTorch on timm, in the forms that it is timed in."""

import copy
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import timm
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qpnet.network.backbones import IMAGENET_DEVIATION, IMAGENET_MEAN
from qpnet.training import augment

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@dataclass(frozen=True)
class Form:
    name: str
    bfloat16: bool = False
    channels_last: bool = False
    compiled: bool = False

    def module(self, module: nn.Module) -> nn.Module:
        placed = copy.deepcopy(module).to(DEVICE)
        return placed.to(memory_format=torch.channels_last) if self.channels_last else placed

    def function(self, function: Callable[..., Any], *, inference: bool = True) -> Callable[..., Any]:
        """Compiling uses CUDA graphs on a GPU, and folds constants such as batch norm for inference."""
        if not self.compiled:
            return function
        torch.compiler.reset()
        return torch.compile(function, dynamic=False, options={"freezing": inference, "triton.cudagraphs": True})


def forms(compiled: bool) -> Iterator[Form]:
    """Plain, then each candidate for tuned. A CPU without bfloat16 instructions would only emulate them, slowly."""
    torch.backends.cudnn.benchmark = True
    bfloat16 = DEVICE.type == "cuda" or torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported()
    yield Form("plain")
    yield Form("eager", bfloat16, True)
    if compiled:
        yield Form("compiled", bfloat16, True, True)


def wait() -> None:
    if DEVICE.type == "cuda":
        torch.cuda.synchronize()


def seeded_model(name: str) -> nn.Module:
    """timm's whole network with random weights, and batch norm statistics that suit them."""
    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=0)
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1.0
            nn.init.uniform_(layer.weight, 0.3, 0.7)
            nn.init.uniform_(layer.bias, 0.0, 0.3)
    with torch.no_grad():
        model.forward_features(torch.randn(2, 3, 128, 128))
    return model.eval()


def cut(model: Any, stride: int) -> tuple[nn.Module, nn.Module]:
    """The stem, and the rest of the network up to the given stride."""
    stages = stride.bit_length() - 2
    if hasattr(model, "layer1"):
        layers = (getattr(model, f"layer{stage + 1}") for stage in range(stages))
        return nn.Sequential(model.conv1, model.bn1, model.act1, model.maxpool), nn.Sequential(*layers)
    layers = list(model.features)
    pools = [index + 1 for index, layer in enumerate(layers) if isinstance(layer, nn.MaxPool2d)]
    if len(pools) > 1:
        return nn.Sequential(*layers[: pools[0]]), nn.Sequential(*layers[pools[0] : pools[stages]])
    *body, last = layers[pools[0] : pools[0] + 2 * stages]
    return nn.Sequential(*layers[: pools[0]]), nn.Sequential(*body, getattr(last, "norm", last))


def min_distances(latent: Tensor, prototypes: Tensor) -> tuple[Tensor, Tensor]:
    """ProtoPNet's expanded form. The squares are summed by pooling, which is cheaper than its convolution with ones."""
    squares = F.avg_pool2d(latent.square().sum(1, keepdim=True), prototypes.shape[2:], 1, divisor_override=1)
    distances = squares - 2 * F.conv2d(latent, prototypes) + prototypes.square().sum((1, 2, 3))[:, None, None]
    return tuple(distances.relu().flatten(2).min(2))


def similarity(distances: Tensor) -> Tensor:
    return torch.log((distances + 1) / (distances + 1e-4))


class Backbone(nn.Module):
    def __init__(self, model: nn.Module, stride: int) -> None:
        super().__init__()
        self.stem, self.body = cut(model, stride)
        self.stem.requires_grad_(False)
        self.register_buffer("mean", torch.tensor(IMAGENET_MEAN)[:, None, None])
        self.register_buffer("deviation", torch.tensor(IMAGENET_DEVIATION)[:, None, None])

    def forward(self, pixels: Tensor, form: Form) -> Tensor:
        x = (pixels - self.mean) / self.deviation
        x = x.contiguous(memory_format=torch.channels_last if form.channels_last else torch.contiguous_format)
        with torch.autocast(DEVICE.type, torch.bfloat16, enabled=form.bfloat16):
            return self.body(self.stem(x))


class Network(nn.Module):
    """Takes its head from qpnet's weights, so that both give the same answers."""

    def __init__(self, backbone: Backbone, architecture: Any, weights: dict[str, Any]) -> None:
        super().__init__()
        self.backbone, self.architecture = backbone, architecture
        self.added = nn.Sequential(
            _convolution(weights["added"]["first"], architecture.kernel),
            nn.ReLU(),
            _convolution(weights["added"]["second"], 1),
            nn.Sigmoid(),
        )
        self.register_buffer("mean", torch.tensor(weights["input"]["mean"])[:, None, None])
        self.register_buffer("prototypes", channels_first(weights["prototypes"]))
        self.register_buffer("last", torch.tensor(weights["last"]))
        self.scale = float(weights["input"]["scale"][0])
        self.eval()

    def latent(self, maps: Tensor, dropout: float = 0.0) -> Tensor:
        x = (maps.float() - self.mean) * self.scale
        return self.added(F.dropout2d(x, dropout) if dropout else x) * self.architecture.latent_scale

    def forward(self, pixels: Tensor, form: Form) -> tuple[Tensor, Tensor, Tensor]:
        distances, positions = min_distances(self.latent(self.backbone(pixels, form)), self.prototypes)
        return similarity(distances) @ self.last, distances, positions

    def loss(self, maps: Tensor, labels: Tensor, windows: Tensor, dropout: float) -> Tensor:
        distances, _ = min_distances(self.latent(maps, dropout), self.latent(windows))
        cluster = distances.masked_fill(self.last.T[labels] == 0, math.inf).amin(1).mean()
        return F.cross_entropy(similarity(distances) @ self.last, labels) + 0.7 * cluster


def _convolution(layer: dict[str, np.ndarray], size: int) -> nn.Conv2d:
    kernel = torch.tensor(layer["kernel"]).reshape(size, size, -1, len(layer["bias"])).permute(3, 2, 0, 1)
    convolution = nn.Conv2d(kernel.shape[1], kernel.shape[0], size)
    convolution.load_state_dict({"weight": kernel, "bias": torch.tensor(layer["bias"])})
    return convolution


def channels_first(array: np.ndarray) -> Tensor:
    return torch.tensor(np.array(array)).permute(0, 3, 1, 2).contiguous().to(DEVICE)


def augmented(pixels: Tensor) -> Tensor:
    c = torch.rand(augment.DRAWS, len(pixels), device=pixels.device) * 2 - 1
    gamma, contrast, brightness = (each[:, None, None, None] for each in c[5:])
    x = (pixels / 255) ** torch.exp(gamma * augment.GAMMA)
    x = ((x - 0.5) * (1 + contrast * augment.CONTRAST) + 0.5 + brightness * augment.BRIGHTNESS).clamp(0, 1) * 255
    angle, zoom, shift = c[0] * float(augment.ROTATION), torch.exp(c[1:3] * augment.ZOOM), c[3:5] * augment.SHIFT * 2
    entries = (
        angle.cos() * zoom[1],
        angle.sin() * zoom[1],
        shift[1],
        -angle.sin() * zoom[0],
        angle.cos() * zoom[0],
        shift[0],
    )
    grid = F.affine_grid(torch.stack(entries, 1).reshape(-1, 2, 3), list(x.shape), align_corners=False)
    return F.grid_sample(x, grid, align_corners=False)

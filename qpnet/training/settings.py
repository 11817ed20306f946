"""The options of a network. One that is left unset takes its value from the recipe."""

import re
from dataclasses import dataclass
from typing import Literal

from qpnet.errors import require
from qpnet.network.catalogue import BACKBONES

LIMITS = {
    "image_size": (16, 2048),
    "prototypes": (1, 500),
    "depth": (1, 4096),
    "kernel": (1, 7),
    "epochs": (1, 10_000),
    "batch_size": (1, 65_536),
    "accumulate": (1, 1024),
    "patience": (1, 10_000),
    "keep": (1, 10_000),
}


def parse_shape(text: str) -> tuple[int, int]:
    found = re.fullmatch(r"\s*([1-9]\d*)\s*[x×]\s*([1-9]\d*)\s*", text, re.IGNORECASE)
    require(found, f"--prototype-shape must be HxW, such as 3x3 or 2x4, or auto; got {text!r}.")
    assert found
    return int(found[1]), int(found[2])


@dataclass(frozen=True, kw_only=True)
class NetworkSettings:
    backbone: str = "resnet18"
    """resnet18, resnet34, resnet50, resnet152, vgg16, vgg19, densenet121, densenet161, or tiny for smoke runs."""
    weights: str | None = None
    """The backbone's weights: a Hugging Face name, a safetensors file, or none. Default: timm's ImageNet weights."""
    stride: Literal[8, 16, 32] | None = None
    """Where the backbone is cut. Default: 16, which gives 14×14 cells at 224 px; 32 under `paper`."""
    image_size: int = 224
    """Images are stretched to this many pixels square."""
    prototypes: int = 10
    """Prototypes for each class; fewer if a class has fewer training images."""
    prototype_shape: str | None = None
    """HxW in cells, or auto to search on validation data. Default: 3x3; 1x1 for protopnet and np."""
    depth: int | None = None
    """Channels of the added layers. Default: 128; 512 under `paper`."""
    kernel: int | None = None
    """The side of the first added convolution. Default: 1; 2 at stride 32."""
    anchor: bool = True
    """After projection, recompute each prototype from its source patch at every step. Not under `paper`."""
    epochs: int | None = None
    """Default: 6 under `frozen`, 15 more under `finetune`, 50 under `paper`."""
    batch_size: int = 32
    """Images in one step, over all devices."""
    accumulate: int = 1
    """Compute each step's gradient in this many parts, to save memory."""
    learning_rate: float | None = None
    """The peak rate of the added layers and prototypes."""
    backbone_learning_rate: float | None = None
    """The peak rate of the backbone, where it is trained."""
    optimizer: Literal["adam", "sgd"] | None = None
    """Default: adam; sgd with momentum under `paper`."""
    patience: int | None = None
    """Stop after this many validated models in a row that are no better than the best."""
    keep: int = 2
    """How many of the latest checkpoints to keep, beside the best."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """The backbone's number type. auto is bfloat16 on a GPU or TPU, and float32 on a CPU."""

    def __post_init__(self) -> None:
        require(self.backbone in BACKBONES, f"--backbone must be one of {', '.join(BACKBONES)}; got {self.backbone!r}.")
        for name, (least, most) in LIMITS.items():
            value = getattr(self, name)
            option = name.replace("_", "-")
            require(
                value is None or least <= value <= most, f"--{option} must be from {least} to {most:,}; got {value}."
            )
        for option, rate in (
            ("learning-rate", self.learning_rate),
            ("backbone-learning-rate", self.backbone_learning_rate),
        ):
            require(rate is None or rate > 0, f"--{option} must be positive; got {rate}.")
        require(self.accumulate <= self.batch_size, "--accumulate cannot be more than --batch-size.")
        if self.prototype_shape not in (None, "auto"):
            parse_shape(str(self.prototype_shape))

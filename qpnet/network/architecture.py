"""A network's sizes, and where its patches lie in the image. Imports no JAX."""

from dataclasses import dataclass

import numpy as np

from qpnet.errors import require
from qpnet.network.catalogue import BACKBONES

LARGEST_DISTANCE = 16.0  # Between two patches of a scaled latent space, whatever their size.


@dataclass(frozen=True)
class Architecture:
    backbone: str
    stride: int
    image_size: int
    classes: int
    per_class: int  # Prototypes of each class; 0 for the black box.
    shape: tuple[int, int]
    depth: int  # Of the added layers; 0 for none.
    kernel: int  # Of the first added layer.
    scaled: bool
    masked: bool

    def __post_init__(self) -> None:
        side = self.cells - self.kernel + 1
        require(
            1 <= min(self.shape) <= max(self.shape) <= side,
            f"--prototype-shape {self.shape[0]}x{self.shape[1]} does not fit the {max(side, 0)}x{max(side, 0)} map "
            f"that {self.backbone} makes of {self.image_size} px images at stride {self.stride}. Choose a smaller "
            "shape, a smaller --stride or a larger --image-size.",
        )

    @property
    def cells(self) -> int:
        return BACKBONES[self.backbone].cells(self.image_size, self.stride)

    @property
    def window(self) -> tuple[int, int]:
        """The backbone cells that one patch is computed from."""
        return self.shape[0] + self.kernel - 1, self.shape[1] + self.kernel - 1

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of patch positions."""
        return self.cells - self.window[0] + 1, self.cells - self.window[1] + 1

    @property
    def owners(self) -> np.ndarray:
        """The class of each prototype."""
        return np.repeat(np.arange(self.classes), self.per_class)

    @property
    def useful_spread(self) -> float:
        """The range of latent values within which distances stay where Eq. 2 still has a slope."""
        return (LARGEST_DISTANCE / (max(self.depth, 1) * self.shape[0] * self.shape[1])) ** 0.5

    @property
    def latent_scale(self) -> float:
        return self.useful_spread if self.scaled else 1.0

    def centres(self, axis: int) -> np.ndarray:
        """The pixel coordinate at the middle of each row (axis 0) or column (axis 1) of patches."""
        first = BACKBONES[self.backbone].first_centre(self.stride) + (self.window[axis] - 1) * self.stride / 2
        return first + self.stride * np.arange(self.grid[axis])

    def spans(self, axis: int) -> np.ndarray:
        """The first pixel of each row or column of patches, and the one past its last."""
        half = self.window[axis] * self.stride / 2
        return np.clip(np.floor(self.centres(axis)[:, None] + [-half, half]), 0, self.image_size).astype(int)

    def boxes(self, positions: np.ndarray) -> np.ndarray:
        """The matched cells as [..., (x0, y0, x1, y1)] in the network's pixels."""
        row, column = np.divmod(positions, self.grid[1])
        return np.stack([self.spans(1)[column], self.spans(0)[row]], -1).reshape(*np.shape(positions), 4)

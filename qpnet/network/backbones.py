"""ResNet, VGG and DenseNet as Linen modules, cut where their maps reach a given stride.

Batch norm always uses its ImageNet statistics, so it is stored as a scale and a bias. Layers carry timm's names, which
are also the checkpoint format.
"""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from qpnet.network.catalogue import BACKBONES
from qpnet.network.convolution import Tile, by_groups, convolve, cpu_kernel

IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32) * 255
IMAGENET_DEVIATION = np.array([0.229, 0.224, 0.225], np.float32) * 255


def _pool_on_cpu(x: Array) -> Array:
    """Rows, then columns: several times quicker there."""
    return nn.max_pool(nn.max_pool(x, (3, 1), (2, 1), ((1, 1), (0, 0))), (1, 3), (1, 2), ((0, 0), (1, 1)))


class Conv(nn.Module):
    """A convolution, with the bias or batch norm that follows it folded in."""

    features: int
    size: int
    stride: int = 1
    then: str = "norm"  # "norm", "bias" or "nothing"
    for_cpu: bool = False
    pooled: bool = False  # By the stem's 3×3 maximum, which commutes with the bias.

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, x.shape[-1], self.features)

        def fold() -> Array | Tile:
            kernel = self.param("kernel", nn.initializers.he_normal(), shape)
            if self.then == "norm":
                kernel = kernel * self.param("scale", nn.initializers.ones, (self.features,))
            kernel = kernel.astype(x.dtype)
            return cpu_kernel(kernel, self.stride) if self.for_cpu else kernel

        # A caller whose weights stand still folds them once and passes the "folded" collection.
        stored = self.is_mutable_collection("folded") or self.has_variable("folded", "weights")
        kernel = self.variable("folded", "weights", fold).value if stored else fold()
        if self.pooled and self.for_cpu:
            y = by_groups(lambda x: _pool_on_cpu(convolve(x, kernel, self.stride)), x)
        elif self.pooled:
            y = nn.max_pool(convolve(x, kernel, self.stride), (3, 3), (2, 2), ((1, 1), (1, 1)))
        else:
            y = convolve(x, kernel, self.stride)
        if self.then == "nothing":
            return y
        return y + self.param("bias", nn.initializers.zeros, (self.features,)).astype(x.dtype)


class Norm(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        scale = self.param("scale", nn.initializers.ones, x.shape[-1:])
        bias = self.param("bias", nn.initializers.zeros, x.shape[-1:])
        return x * scale.astype(x.dtype) + bias.astype(x.dtype)


def _blocks(x: Array) -> Array:
    """[B, H, W, I] as [B, H/2, 2, W/2, 2, I]: reducing these is far quicker to differentiate than a window."""
    height, width = x.shape[1] // 2, x.shape[2] // 2
    return x[:, : 2 * height, : 2 * width].reshape(len(x), height, 2, width, 2, -1)


class Backbone(nn.Module):
    """Pixels [B, S, S, 1 or 3] on the 0–255 scale to maps [B, S/stride, S/stride, channels]."""

    architecture: str
    stride: int
    dtype: Any = jnp.float32
    for_cpu: bool = False
    fixed_stem: bool = False  # No gradient passes through the full-size first stage, the costliest to differentiate.

    @nn.compact
    def __call__(self, pixels: Array) -> Array:
        x = ((pixels - IMAGENET_MEAN.reshape(1, 1, 1, 3)) / IMAGENET_DEVIATION.reshape(1, 1, 1, 3)).astype(self.dtype)
        spec = BACKBONES[self.architecture]
        halvings = self.stride.bit_length() - 1
        return getattr(self, f"_{spec.family}")(x, spec, halvings)

    def _conv(self, x: Array, name: str, features: int, size: int, stride: int = 1, then: str = "norm") -> Array:
        return Conv(features, size, stride, then, self.for_cpu, name=name)(x)

    def _end_stem(self, x: Array) -> Array:
        return jax.lax.stop_gradient(x) if self.fixed_stem else x

    def _stem(self, x: Array, name: str, features: int) -> Array:
        return self._end_stem(nn.relu(Conv(features, 7, 2, for_cpu=self.for_cpu, pooled=True, name=name)(x)))

    def _resnet(self, x: Array, spec: Any, halvings: int) -> Array:
        x = self._stem(x, "conv1", 64)
        for stage, blocks in enumerate(spec.blocks[: halvings - 1]):
            for block in range(blocks):
                stride = 2 if stage and not block else 1
                x = self._residual(x, f"layer{stage + 1}.{block}", 64 << stage, stride, spec.width)
        return x

    def _residual(self, x: Array, name: str, width: int, stride: int, expansion: int) -> Array:
        basic = [(width, 3, stride), (width, 3, 1)]
        bottleneck = [(width, 1, 1), (width, 3, stride), (width * expansion, 1, 1)]
        y = x
        for number, layer in enumerate(basic if expansion == 1 else bottleneck, 1):
            y = self._conv(y if number == 1 else nn.relu(y), f"{name}.conv{number}", *layer)
        if y.shape[-1] != x.shape[-1]:
            x = self._conv(x, f"{name}.downsample.0", y.shape[-1], 1, stride)
        return nn.relu(x + y)

    def _vgg(self, x: Array, spec: Any, halvings: int) -> Array:
        index = 0
        for stage, layers in enumerate(spec.blocks[:halvings]):
            for _ in range(layers):
                x = nn.relu(self._conv(x, f"features.{index}", spec.width << min(stage, 3), 3, then="bias"))
                index += 2
            x = _blocks(x).max((2, 4))
            x = x if stage else self._end_stem(x)
            index += 1
        return x

    def _densenet(self, x: Array, spec: Any, halvings: int) -> Array:
        x = self._stem(x, "features.conv0", 2 * spec.width)
        for stage, layers in enumerate(spec.blocks[: halvings - 1], 1):
            if stage > 1:
                # Averaging commutes with a 1×1 convolution, and doing it first saves three quarters of the products.
                name = f"features.transition{stage - 1}.conv"
                x = self._conv(_blocks(x).mean((2, 4)), name, x.shape[-1] // 2, 1, then="nothing")
            for layer in range(1, layers + 1):
                name = f"features.denseblock{stage}.denselayer{layer}"
                y = self._conv(nn.relu(Norm(name=f"{name}.norm1")(x)), f"{name}.conv1", 4 * spec.width, 1)
                # The later stages' many small layers would take longer to compile in the CPU's form than it saves.
                grow = Conv(spec.width, 3, then="nothing", for_cpu=self.for_cpu and stage <= 2, name=f"{name}.conv2")
                x = jnp.concatenate([x, grow(nn.relu(y))], -1)
            x = nn.relu(Norm(name="features.norm5" if stage == 4 else f"features.transition{stage}.norm")(x))
        return x

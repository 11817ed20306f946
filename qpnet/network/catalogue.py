"""The backbones and the prototype models on offer, as tables. Imports no JAX."""

from dataclasses import dataclass


@dataclass(frozen=True)
class BackboneSpec:
    family: str
    blocks: tuple[int, ...]  # Layers in each stage.
    width: int  # A ResNet's expansion, a DenseNet's growth, a VGG's first channels.
    weights: str
    coarse_weights: str | None = None  # Those whose last stage makes better fixed features, if `weights` do not.

    def cells(self, image_size: int, stride: int) -> int:
        """The side of the map: strided convolutions round up, pooling rounds down."""
        return -(-image_size // self._convolved(stride)) // (stride // self._convolved(stride))

    def channels(self, stride: int) -> int:
        halvings = stride.bit_length() - 1
        if self.family != "densenet":
            return 16 * stride * self.width if self.family == "resnet" else self.width << min(halvings - 1, 3)
        channels = 4 * self.width
        for layers in self.blocks[: halvings - 1]:
            channels = channels // 2 + layers * self.width
        return channels

    def first_centre(self, stride: int) -> float:
        """Where the first cell's receptive field is centred. Only pooling moves it off the first pixel."""
        return 0.5 + (stride - self._convolved(stride)) / 2

    def _convolved(self, stride: int) -> int:
        """The part of the stride that comes from padded, odd-sized windows."""
        return {"vgg": 1, "densenet": 4}.get(self.family, stride)


BACKBONES = {
    "resnet18": BackboneSpec("resnet", (2, 2, 2, 2), 1, "timm/resnet18.a1_in1k", "timm/resnet18.tv_in1k"),
    "resnet34": BackboneSpec("resnet", (3, 4, 6, 3), 1, "timm/resnet34.tv_in1k"),
    "resnet50": BackboneSpec("resnet", (3, 4, 6, 3), 4, "timm/resnet50.a1_in1k"),
    "resnet152": BackboneSpec("resnet", (3, 8, 36, 3), 4, "timm/resnet152.tv_in1k"),
    "vgg16": BackboneSpec("vgg", (2, 2, 3, 3, 3), 64, "timm/vgg16.tv_in1k"),
    "vgg19": BackboneSpec("vgg", (2, 2, 4, 4, 4), 64, "timm/vgg19.tv_in1k"),
    "densenet121": BackboneSpec("densenet", (6, 12, 24, 16), 32, "timm/densenet121.tv_in1k"),
    "densenet161": BackboneSpec("densenet", (6, 12, 36, 24), 48, "timm/densenet161.tv_in1k"),
    "tiny": BackboneSpec("vgg", (1, 1, 1, 1, 1), 12, "none"),
}


@dataclass(frozen=True)
class Variant:
    """One column of the network paper's Table 1."""

    title: str
    shape: tuple[int, int] | None  # The default h×w; None for no prototypes.
    other_weight: float = 0.0  # From a prototype to the classes that are not its own.
    tuned: bool = False  # Whether the last layer is tuned after projection.
    cluster: float = 0.8
    separation: float = 0.08


VARIANTS = {
    "quasi": Variant("Quasi-ProtoPNet", (3, 3), cluster=0.7, separation=0.0),
    "protopnet": Variant("ProtoPNet", (1, 1), -0.5, tuned=True),
    "np": Variant("NP-ProtoPNet", (1, 1), -1.0),
    "gen": Variant("Gen-ProtoPNet", (3, 3), -0.5, tuned=True),
    "ps": Variant("Ps-ProtoPNet", (3, 3), -1.0),
    "blackbox": Variant("Black box", None, cluster=0.0, separation=0.0),
}

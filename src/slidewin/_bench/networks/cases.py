"""The networks that the suites run by default. A name is torchvision's if it has one, and otherwise timm's."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from slidewin._bench.results import EAGER_LAST, ResultRow

NETWORK_SUITES = ("networks", "network-costs", "zoo", "bfloat16")

MOBILE = ("mobilenet_v2", "mobilenet_v3_large", "efficientnet_b0", "shufflenet_v2_x1_0", "regnet_y_800mf")
NETWORKS = (*MOBILE, "resnet18", "googlenet", "convnext_tiny")
UNETS = {"unet_2d": 2, "unet_3d": 3}
"""architectures.py defines these, with so many spatial axes."""
TRAINED = (*MOBILE[:4], "resnet18", "convnext_tiny", *UNETS)

ZOO = {
    "classic": ("alexnet", "vgg11_bn", "squeezenet1_1", "resnet18", "resnet50", "resnext26ts", "regnet_x_400mf"),
    "mobile": (
        "mobilenet_v2",
        "mobilenet_v3_small",
        "mobilenetv4_conv_small",
        "mnasnet0_5",
        "shufflenet_v2_x0_5",
        "ghostnet_050",
        "lcnet_050",
        "tf_efficientnet_lite0",
        "mixnet_s",
        "repvgg_a0",
    ),
    "branching": ("googlenet", "inception_v3", "densenet121", "dla34", "res2net50_48w_2s", "hrnet_w18_small"),
    "gated": ("efficientnet_b0", "regnet_y_400mf", "seresnet18", "ecaresnet26t", "resnest14d", "nf_regnet_b0"),
    "modern": ("convnext_atto", "convnextv2_atto", "inception_next_atto", "poolformer_s12", "resmlp_12_224"),
    "transformer": ("vit_tiny_patch16_224", "swin_t", "pvt_v2_b0", "mobilevit_xxs", "levit_128s", "edgenext_xx_small"),
    "video": ("r3d_18", "s3d"),
    "segmenter": ("lraspp_mobilenet_v3_large", "deeplabv3_mobilenet_v3_large", "fcn_resnet50"),
    "detector": ("ssdlite320_mobilenet_v3_large", "retinanet_resnet50_fpn", "fasterrcnn_mobilenet_v3_large_320_fpn"),
}
KINDS = {name: kind for kind, names in ZOO.items() for name in names}

FIRST_CALL, NEW_SIZES, PEAK_MEMORY = COSTS = ("first-call", "new-sizes", "peak-memory")
WORST = "worst"
"""In a row's `seconds`, this names the dearest of the new sizes."""
WEIGHTS, PACKED = "weights", "packed"
"""In a row's `memory`, these name the size of the parameters, and that of the back end's packed form of them."""
SETUP = "setup"
"""In a row's `memory`, this follows a contender's name for what its first training step leaves behind."""

EMPTY_CACHE, LATER = "empty cache", "later"
"""In a session's `seconds`, these name its start without a kernel cache, and the later half of its new sizes."""
FILE = "onnx"
"""The rows of a model that is given as a file have this for their layout."""

PEER_TITLES = {"torch": "eager", "compile": "Inductor", "onnxruntime": "ONNX Runtime", "openvino": "OpenVINO"}
"""These peers run whole networks. We are a torch.compile too, so that peer goes by its back end's name."""
TRAINING_TITLES = {"torch": "eager", EAGER_LAST: "channels-last", "compile": "Inductor"}


def is_file(model: str) -> bool:
    return model.lower().endswith(".onnx")


class NetworkCase(NamedTuple):
    model: str
    batch: int = 1
    cost: str = ""
    """The network-costs suite measures this one of `COSTS`."""
    direction: str = "forward"
    """Inference is "forward", and a training step is "both"."""
    layout: str = ""
    """Only the models suite chooses a layout."""
    shapes: tuple[str, ...] = ()
    """The inputs of an ONNX file have these sizes, each as in `x=1x3x640x640`."""

    @property
    def is_file(self) -> bool:
        return is_file(self.model)

    @property
    def name(self) -> str:
        """Returns what -k matches."""
        return f"{self.cost} {self.model}".strip()

    @property
    def trains(self) -> bool:
        return self.direction == "both"

    def __str__(self) -> str:
        return f"{self.name}, batch {self.batch}{', training' * self.trains}"

    def row(self) -> ResultRow:
        if self.is_file:
            return ResultRow(Path(self.model).stem, "", FILE, "float32", self.direction, family=self.cost)
        return ResultRow(self.model, f"batch {self.batch}", self.layout, "float32", self.direction, family=self.cost)


MODELS = (
    *(NetworkCase(name) for name in ("googlenet", "squeezenet1_1", "shufflenet_v2_x1_0", "resnet18", *MOBILE[:3])),
    *(NetworkCase(name, direction="both") for name in MOBILE[:3]),
    NetworkCase("resnet50", layout="last"),
    NetworkCase("s3d"),
)
"""The models suite runs these with the drop-in."""

"""Any torchvision or timm model by name, with random weights in which every layer bears on the output."""

from __future__ import annotations

from dataclasses import dataclass
from importlib.util import find_spec
from itertools import pairwise

import torch
from torch import Tensor, nn
from torchvision import models

from slidewin._bench.networks.cases import UNETS

_TIMM = "timm/"  # before a name, asks for timm's model even if torchvision has one
_SIDE, _DETECTOR_SIDE, _FRAMES = 224, 320, 16
_SIDES = {"inception_v3": 299} | dict.fromkeys(("r3d_18", "mc3_18", "r2plus1d_18"), 112)
_OPTIONS = {name: {"init_weights": False, "aux_logits": False} for name in ("googlenet", "inception_v3")}
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


@dataclass(frozen=True)
class Architecture:
    model: nn.Module
    """The model is in evaluation mode, float32 and channels-first."""
    sample_shape: tuple[int, ...]

    def input(self, batch: int) -> Tensor:
        """Returns another input at each call."""
        return torch.randn(batch, *self.sample_shape)


class _UNet(nn.Module):
    """This U-Net with instance norm is what medical segmentation uses. Neither torchvision nor timm has one."""

    def __init__(self, rank: int) -> None:
        super().__init__()
        widths = (32, 64, 128, 256) if rank == 2 else (16, 32, 64, 128)
        levels, transposed = list(pairwise(widths)), getattr(nn, f"ConvTranspose{rank}d")
        self.stem, self.head = _stage(rank, 1, widths[0]), _CONVOLUTIONS[rank - 1](widths[0], 4, 1)
        self.encoder = nn.ModuleList([_stage(rank, narrow, wide, stride=2) for narrow, wide in levels])
        self.upsampling = nn.ModuleList([transposed(wide, narrow, 2, 2) for narrow, wide in levels[::-1]])
        self.decoder = nn.ModuleList([_stage(rank, 2 * narrow, narrow) for narrow, _ in levels[::-1]])

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.stem(x), []
        for stage in self.encoder:
            skipped.append(x)
            x = stage(x)
        for upsample, stage in zip(self.upsampling, self.decoder, strict=True):
            x = stage(torch.cat([upsample(x), skipped.pop()], 1))
        return self.head(x)


def _stage(rank: int, channels: int, filters: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    convolution, norm = _CONVOLUTIONS[rank - 1], getattr(nn, f"InstanceNorm{rank}d")
    for conv in convolution(channels, filters, 3, stride, 1), convolution(filters, filters, 3, 1, 1):
        layers += conv, norm(filters, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers)


def check_name(name: str) -> None:
    """Raises ValueError unless `build` knows the name."""
    if name in models.list_models(models.optical_flow):
        raise ValueError(f"{name} takes pairs of frames; only models of one input are supported")
    if name in UNETS or name in models.list_models():
        return
    if not find_spec("timm"):
        raise ValueError(f"torchvision has no model {name!r}, and timm is not installed")
    import timm

    if not timm.is_model(name.removeprefix(_TIMM)):
        raise ValueError(f"neither torchvision nor timm has a model {name!r}; list_models() of each names them")


def build(name: str) -> Architecture:
    """Returns the same network at every call. Nothing is downloaded."""
    check_name(name)
    torch.manual_seed(0)
    if name in UNETS:
        network = Architecture(_UNet(UNETS[name]), {2: (1, 128, 128), 3: (1, 32, 32, 32)}[UNETS[name]])
    else:
        network = _from_torchvision(name) if name in models.list_models() else _from_timm(name.removeprefix(_TIMM))
    network.model.eval()
    with torch.no_grad():
        _draw_parameters(network.model)
        _take_batch_statistics(network.model, network.input(2))
    return network


def to_channels_last(model: nn.Module, x: Tensor) -> Tensor:
    """Converts the model in place, and returns its input converted."""
    layout = torch.channels_last_3d if x.dim() == 5 else torch.channels_last
    model.to(memory_format=layout)  # type: ignore[call-overload]
    return x.clone(memory_format=layout)


def _from_torchvision(name: str) -> Architecture:
    options: dict[str, object] = {"weights": None, **_OPTIONS.get(name, {})}
    side = _SIDES.get(name, _SIDE)
    is_detector = name in models.list_models(models.detection)
    if is_detector or name in models.list_models(models.segmentation):
        options["weights_backbone"] = None
    model = models.get_model(name, **options)
    if is_detector:
        side = _DETECTOR_SIDE
        model.transform.min_size = (side,)  # or it would enlarge the image to 800 pixels
    frames = (_FRAMES,) if name in models.list_models(models.video) else ()
    return Architecture(model, (3, *frames, side, side))


def _from_timm(name: str) -> Architecture:
    import timm

    model = timm.create_model(name, pretrained=False)
    settings = timm.get_pretrained_cfg(name)
    return Architecture(model, settings.input_size if settings and settings.fixed_input_size else (3, _SIDE, _SIDE))


def _draw_parameters(model: nn.Module) -> None:
    """Models start with zero biases, zeroed heads and branches scaled by 0 or 1e-6, behind which a fault would hide."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            is_constant = parameter.min() == parameter.max()
            if name == "weight" and isinstance(module, _CONVOLUTIONS):
                nn.init.kaiming_normal_(parameter)
            elif name == "weight" and isinstance(module, nn.Linear):
                nn.init.kaiming_normal_(parameter, nonlinearity="linear")  # larger, and attention magnifies rounding
            elif is_constant and name.endswith("bias"):
                parameter.add_(0.1 * torch.randn_like(parameter))
            elif is_constant:
                parameter.uniform_(0.5, 1.0)
    for name, parameter in model.named_parameters():
        if name.endswith("cls_logits.weight"):  # or a detector's best scores would all be 1, in an order left to chance
            parameter.mul_(0.1)


def _take_batch_statistics(model: nn.Module, x: Tensor) -> None:
    """Gives each batch norm the statistics of what reaches it, so that activations neither die nor explode."""

    def take(norm: nn.Module, inputs: tuple[Tensor, ...]) -> None:
        by_channel = inputs[0].transpose(0, 1).flatten(1)
        variance, mean = torch.var_mean(by_channel, dim=1, correction=0)
        norm.running_mean = mean
        # A channel that hardly varies, as behind a global pool, would otherwise magnify rounding errors.
        norm.running_var = variance + 0.1 * by_channel.var()

    hooks = [module.register_forward_pre_hook(take) for module in model.modules() if isinstance(module, _BATCH_NORMS)]
    model(x)
    for hook in hooks:
        hook.remove()

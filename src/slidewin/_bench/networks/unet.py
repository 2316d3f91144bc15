"""A 3-D U-Net with instance norm, as medical segmentation uses. Neither torchvision nor timm has one."""

from __future__ import annotations

from itertools import pairwise

import torch
from torch import Tensor, nn

SAMPLE_SHAPE = 1, 32, 32, 32
_WIDTHS = 16, 32, 64, 128
_CLASSES = 4


def _stage(channels: int, filters: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for conv in nn.Conv3d(channels, filters, 3, stride, 1), nn.Conv3d(filters, filters, 3, 1, 1):
        layers += conv, nn.InstanceNorm3d(filters, affine=True), nn.LeakyReLU(inplace=True)
    return nn.Sequential(*layers)


class UNet3d(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        levels = list(pairwise(_WIDTHS))
        self.stem, self.head = _stage(SAMPLE_SHAPE[0], _WIDTHS[0]), nn.Conv3d(_WIDTHS[0], _CLASSES, 1)
        self.encoder = nn.ModuleList([_stage(narrow, wide, stride=2) for narrow, wide in levels])
        self.upsampling = nn.ModuleList([nn.ConvTranspose3d(wide, narrow, 2, 2) for narrow, wide in levels[::-1]])
        self.decoder = nn.ModuleList([_stage(2 * narrow, narrow) for narrow, _ in levels[::-1]])

    def forward(self, x: Tensor) -> Tensor:
        x, skipped = self.stem(x), []
        for stage in self.encoder:
            skipped.append(x)
            x = stage(x)
        for upsample, stage in zip(self.upsampling, self.decoder, strict=True):
            x = stage(torch.cat([upsample(x), skipped.pop()], 1))
        return self.head(x)

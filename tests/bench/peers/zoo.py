"""The zoo's models, which reach Ingot as exports."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import timm
import torch
import torchvision
from torch import nn

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


class Wired(nn.Module):  # type: ignore[misc]
    """`function(x, *parts)` as a module."""

    def __init__(self, function: Callable[..., Any], *parts: nn.Module) -> None:
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, x: Any) -> Any:
        return self.function(x, *self.parts)


def residual(*layers: nn.Module) -> nn.Module:
    return Wired(lambda x, branch: x + branch(x), nn.Sequential(*layers))


def lraspp() -> nn.Module:
    """Dilated depthwise filters, and resizing."""
    model = torchvision.models.segmentation.lraspp_mobilenet_v3_large(weights_backbone=None)
    return Wired(lambda x, segment: segment(x)["out"], model)


def unet3d() -> nn.Module:
    """Volumes with few channels, instance norms, and transposed convolutions."""

    def stage(inputs: int, outputs: int, stride: int = 1) -> nn.Module:
        convolution = nn.Conv3d(inputs, outputs, 3, stride, 1)
        return nn.Sequential(convolution, nn.InstanceNorm3d(outputs, affine=True), nn.LeakyReLU())

    inner = stage(192, 192)
    for width in (96, 48, 24):
        up = nn.ConvTranspose3d(2 * width, width, 2, 2)
        below = nn.Sequential(stage(width, 2 * width, 2), inner, up)
        skip = Wired(lambda x, below: torch.cat([x, below(x)], 1), below)
        inner = nn.Sequential(stage(width, width), skip, stage(2 * width, width))
    return nn.Sequential(stage(4, 24), inner, nn.Conv3d(24, 3, 1))


def generator() -> nn.Module:
    """A GAN's, from noise to 128 x 128 by transposed convolutions."""
    layers: list[nn.Module] = [nn.ConvTranspose2d(128, 1024, 4)]
    for inputs, outputs in [(1024, 512), (512, 256), (256, 128), (128, 64), (64, 3)]:
        layers += [nn.BatchNorm2d(inputs), nn.ReLU(), nn.ConvTranspose2d(inputs, outputs, 4, 2, 1)]
    return nn.Sequential(*layers, nn.Tanh())


def upscaler() -> nn.Module:
    """Super-resolution: narrow convolutions of a large image."""

    def conv(inputs: int, outputs: int) -> nn.Module:
        return nn.Conv2d(inputs, outputs, 3, padding=1)

    blocks = [residual(conv(32, 48), nn.ReLU(), conv(48, 32)) for _ in range(6)]
    return nn.Sequential(conv(3, 32), *blocks, conv(32, 12), nn.PixelShuffle(2))


def tasnet() -> nn.Module:
    """Separates speech with depthwise filters whose dilation grows to 512."""
    blocks = [
        residual(
            *(nn.Conv1d(128, 512, 1), nn.PReLU(), nn.GroupNorm(1, 512)),
            nn.Conv1d(512, 512, 3, padding=2**i, dilation=2**i, groups=512),
            *(nn.PReLU(), nn.GroupNorm(1, 512), nn.Conv1d(512, 128, 1)),
        )
        for i in range(10)
    ]
    return nn.Sequential(nn.Conv1d(1, 128, 16, 8), *blocks, nn.ConvTranspose1d(128, 1, 16, 8))


def conformer() -> nn.Module:
    """Attention between depthwise filters of 31 taps."""

    def attend(x: Any, joined: nn.Module) -> Any:
        q, k, v = joined(x).unflatten(2, (3, 4, 64)).permute(2, 0, 3, 1, 4)
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)

    def block() -> nn.Module:
        filters = nn.Sequential(
            *(nn.Conv1d(256, 512, 1), nn.GLU(1), nn.Conv1d(256, 256, 31, padding=15, groups=256)),
            *(nn.BatchNorm1d(256), nn.SiLU(), nn.Conv1d(256, 256, 1)),
        )
        branches = [
            [Wired(attend, nn.Linear(256, 768)), nn.Linear(256, 256)],
            [Wired(lambda x, along: along(x.transpose(1, 2)).transpose(1, 2), filters)],
            [nn.Linear(256, 1024), nn.SiLU(), nn.Linear(1024, 256)],
        ]
        return nn.Sequential(*(residual(nn.LayerNorm(256), *layers) for layers in branches))

    return nn.Sequential(*(block() for _ in range(8)))


def tagger() -> nn.Module:
    """A recurrence in both directions."""
    recurrence = nn.GRU(256, 256, bidirectional=True, batch_first=True)
    return Wired(lambda x, gru, head: head(gru(x)[0]), recurrence, nn.Linear(512, 50))


MAKERS: dict[str, Callable[[], Any]] = {
    "efficientnetv2": lambda: timm.create_model("efficientnetv2_rw_s"),
    "mobilenetv2": lambda: timm.create_model("mobilenetv2_100"),
    "convnextv2": lambda: timm.create_model("convnextv2_tiny"),
    "resnext50": lambda: timm.create_model("resnext50_32x4d"),
    "r2plus1d": torchvision.models.video.r2plus1d_18,
    **{f.__name__: f for f in (lraspp, unet3d, generator, upscaler, tasnet, conformer, tagger)},
}


class Zoo(Peer):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        self.model = MAKERS[workload.name.partition("-")[0]]().to(dtype).eval()
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(self.like(name, tensor.shape))
        x = on_device(workload.inputs())["x"].to(dtype)
        if layout := {4: torch.channels_last, 5: torch.channels_last_3d}.get(x.dim()):
            self.model, x = self.model.to(memory_format=layout), x.to(memory_format=layout)
        self.args = (x,)

    def call(self, *args: Any) -> Any:
        return self.model(*args)

    def save(self, folder: Path) -> Path:
        """The model in f32, as it is usually exported. That is on the CPU: from a GPU, PyTorch
        saves a recurrent layer's weights wrongly, and its ONNX exporter may crash."""
        with self.args[0].device:
            exact = Zoo(self.workload, torch.float32, self.weights)
        model, args = exact.model.cpu(), (exact.args[0].cpu().contiguous(),)
        if self.workload.name.endswith("-pt2"):
            program = torch.export.export(Wired(lambda x, model: model(x), model), args)
            torch.export.save(program, folder / "zoo.pt2")
            return folder / "zoo.pt2"
        with warnings.catch_warnings(action="ignore"):
            torch.onnx.export(model, args, folder / "zoo.onnx", input_names=["x"], dynamo=False)
        return folder / "zoo.onnx"

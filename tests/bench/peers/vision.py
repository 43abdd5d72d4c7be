"""ViT and ResNet from `timm`, channels last, with weights under the names of `transformers`."""

from __future__ import annotations

import re
from typing import Any

import timm
import torch

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


def renamed(name: str, rules: list[tuple[str, Any]]) -> str:
    for pattern, replacement in rules:
        name = re.sub(pattern, replacement, name)
    return name


class Classifier(Peer):
    def load(self, model: Any) -> None:
        self.model = model.to(self.dtype).to(memory_format=torch.channels_last).eval()
        for name, tensor in self.model.state_dict().items():
            if tensor.is_floating_point():
                tensor.copy_(self.stored(name, tensor.shape))
        pixels = on_device(self.workload.inputs())["pixel_values"]
        self.args = (pixels.to(self.dtype).contiguous(memory_format=torch.channels_last),)

    def stored(self, name: str, shape: tuple[int, ...]) -> Any:
        """The value of one of timm's tensors."""
        raise NotImplementedError

    def call(self, *args: Any) -> Any:
        return self.model(*args)


VIT_NAMES: list[tuple[str, Any]] = [
    (r"^cls_token", "vit.embeddings.cls_token"),
    (r"^pos_embed", "vit.embeddings.position_embeddings"),
    (r"^patch_embed\.proj", "vit.embeddings.patch_embeddings.projection"),
    (r"^blocks", "vit.encoder.layer"),
    (r"norm1", "layernorm_before"),
    (r"norm2", "layernorm_after"),
    (r"attn\.qkv", "attention.attention.{}"),
    (r"attn\.proj", "attention.output.dense"),
    (r"mlp\.fc1", "intermediate.dense"),
    (r"mlp\.fc2", "output.dense"),
    (r"^norm", "vit.layernorm"),
    (r"^head", "classifier"),
]


class Vit(Classifier):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        c = workload.config
        self.load(
            timm.create_model(
                "vit_base_patch16_224",
                img_size=c["image_size"],
                embed_dim=c["hidden_size"],
                depth=c["num_hidden_layers"],
                num_heads=c["num_attention_heads"],
                mlp_ratio=c["intermediate_size"] / c["hidden_size"],
            )
        )

    def stored(self, name: str, shape: tuple[int, ...]) -> Any:
        name = renamed(name, VIT_NAMES)
        if "{}" not in name:
            return self.like(name, shape)
        third = (shape[0] // 3, *shape[1:])
        return torch.cat([self.like(name.format(p), third) for p in ("query", "key", "value")])


RESNET_NAMES: list[tuple[str, Any]] = [
    (r"^conv1", "resnet.embedder.embedder.convolution"),
    (r"^bn1", "resnet.embedder.embedder.normalization"),
    (r"^layer(\d)", lambda m: f"resnet.encoder.stages.{int(m[1]) - 1}.layers"),
    (r"conv(\d)", lambda m: f"layer.{int(m[1]) - 1}.convolution"),
    (r"bn(\d)", lambda m: f"layer.{int(m[1]) - 1}.normalization"),
    (r"downsample\.0", "shortcut.convolution"),
    (r"downsample\.1", "shortcut.normalization"),
    (r"^fc", "classifier.1"),
]


class Resnet(Classifier):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        name = "resnet50" if workload.config["layer_type"] == "bottleneck" else "resnet18"
        self.load(timm.create_model(name, layers=workload.config["depths"]))

    def stored(self, name: str, shape: tuple[int, ...]) -> Any:
        return self.like(renamed(name, RESNET_NAMES), shape)

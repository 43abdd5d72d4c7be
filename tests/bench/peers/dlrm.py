"""DLRM with all its tables in one, so that a single gather serves every bag."""

from __future__ import annotations

from itertools import pairwise
from typing import Any

import torch
import torch.nn.functional as F

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


class Dlrm(Peer):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        c, dims = workload.config, workload.dims
        count, rows, width = dims["TABLES"], dims["ROWS"], dims["D"]
        self.table = torch.cat(
            [self.matrix(f"tables.{i}.weight", rows, width) for i in range(count)]
        )
        self.first_rows = torch.arange(count)[:, None] * rows
        self.places = torch.arange(dims["BAG"])
        self.pairs = torch.tril_indices(count + 1, count + 1, -1)
        self.bottom = self.mlp("bottom", [dims["DENSE"], *c["bottom_sizes"], width])
        self.top = self.mlp("top", [width + self.pairs.shape[1], *c["top_sizes"], 1])
        inputs = on_device(workload.inputs())
        self.args = inputs["dense"].to(dtype), inputs["ids"], inputs["lengths"]

    def mlp(self, path: str, sizes: list[int]) -> Any:
        layers = []
        for i, (inputs, outputs) in enumerate(pairwise(sizes)):
            layer = torch.nn.Linear(inputs, outputs, dtype=self.dtype)
            for name, parameter in layer.named_parameters():
                parameter.copy_(self.like(f"{path}.{i}.{name}", parameter.shape))
            layers += [layer, torch.nn.ReLU()]
        return torch.nn.Sequential(*layers[:-1]).eval()

    def call(self, *args: Any) -> Any:
        dense, ids, lengths = args
        rows, used = ids + self.first_rows, (self.places < lengths[..., None]).to(self.dtype)
        if torch.compiler.is_compiling():  # Inductor fuses this, but not embedding_bag
            bags = (self.table[rows] * used[..., None]).sum(2)
        else:
            bags = F.embedding_bag(
                rows.flatten(0, 1), self.table, mode="sum", per_sample_weights=used.flatten(0, 1)
            ).unflatten(0, lengths.shape)
        x = self.bottom(dense).relu()
        features = torch.cat([x[:, None], bags], 1)
        products = (features @ features.mT)[:, self.pairs[0], self.pairs[1]]
        return self.top(torch.cat([x, products], 1))[:, 0].sigmoid()

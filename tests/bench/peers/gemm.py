"""One product, which PyTorch hands to cuBLAS."""

from __future__ import annotations

from typing import Any

import torch

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


class Gemm(Peer):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        size = workload.dims["N"]
        self.args = on_device(workload.inputs())["x"].to(dtype), self.matrix("weight", size, size)

    def call(self, *args: Any) -> Any:
        return torch.nn.functional.linear(*args)

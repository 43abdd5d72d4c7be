"""One product, which PyTorch hands to cuBLAS."""

from __future__ import annotations

from typing import Any

import torch

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


def by_rows(x: Any) -> tuple[Any, Any]:
    """E4M3 codes, and a scale for each row. A GPU divides by a number through its reciprocal,
    which in f32 would move the scale by a bit, and with it every tie."""
    scales = (x.float().abs().amax(1, keepdim=True).double() / 448).float()
    return (x.float() / scales).to(torch.float8_e4m3fn), scales


class Gemm(Peer):
    args: tuple[Any, ...]

    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        size = workload.dims["N"]
        self.args = on_device(workload.inputs())["x"].to(dtype), self.matrix("weight", size, size)
        if workload.fp8:
            x, w = self.args
            self.args = *by_rows(w), *(by_rows(x) if workload.config.get("bare") else [x])

    def call(self, *args: Any) -> Any:
        if not self.workload.fp8:
            return torch.nn.functional.linear(*args)
        w, w_scales, *given = args
        x, x_scales = given if len(given) == 2 else by_rows(given[0])
        if x.is_cuda and self.dtype == torch.bfloat16:
            fast = "--fast-sums" in self.workload.flags
            return torch._scaled_mm(
                x, w.T, x_scales, w_scales.T, out_dtype=self.dtype, use_fast_accum=fast
            )
        return (x.float() @ w.float().T * x_scales * w_scales.T).to(self.dtype)

"""GAUC over sessions padded to a rectangle. Random predictions have next to no ties."""

from __future__ import annotations

from typing import Any

import torch

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


def mean_auc(predictions: Any, labels: Any, weights: Any, lengths: Any, longest: int) -> Any:
    column = torch.arange(longest, device=lengths.device)
    real = column < lengths[:, None]
    rows = torch.where(real, (lengths.cumsum(0) - lengths)[:, None] + column, 0)
    rows, real = (x.gather(1, predictions[rows].argsort(1)) for x in (rows, real))
    positive = weights[rows] * labels[rows] * real
    negative = weights[rows] * (1 - labels[rows]) * real
    pairs = positive.sum(1) * negative.sum(1)
    auc = (positive * negative.cumsum(1)).sum(1) / pairs.clamp(min=1e-30)
    return auc.double().sum() / (pairs > 0).sum()


class Gauc(Peer):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        self.args = tuple(on_device(workload.inputs()).values())

    def call(self, *args: Any) -> Any:
        """Pads to the bound."""
        predictions, labels, weights, lengths = args
        return mean_auc(predictions, labels, weights, lengths, self.workload.dims["MAX_CANDIDATES"])

    def eager(self, *args: Any) -> Any:
        """Reads the longest length back and pads to that, as is usual."""
        predictions, labels, weights, lengths = args
        return mean_auc(predictions, labels, weights, lengths, int(lengths.max()))

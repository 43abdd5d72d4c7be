"""BERT, as `transformers` has it, without the Python that prepares its mask."""

from __future__ import annotations

from typing import Any

from transformers import BertConfig, BertModel

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import Workload


class Bert(Peer):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        config = BertConfig(**workload.config)
        self.model = BertModel(config, add_pooling_layer=False).to(dtype).eval()
        for name, parameter in self.model.named_parameters():
            parameter.copy_(self.like(name, parameter.shape))
        inputs = on_device(workload.inputs())
        self.args = inputs["input_ids"], inputs["attention_mask"].bool()[:, None, None, :]

    def call(self, *args: Any) -> Any:
        ids, mask = args
        return self.model.encoder(self.model.embeddings(ids), attention_mask=mask)[0]

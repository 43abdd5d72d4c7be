"""Llama and OLMoE, written for speed: a static cache, joined projections, no Python in the way."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from bench.peers.base import Peer, Weights, on_device
from bench.workloads import GROUP, Workload


class Linear:
    def __init__(self, weight: Any, int4: bool) -> None:
        self.weight, self.packed = weight, None
        if int4 and weight.is_cuda and weight.dtype == torch.bfloat16:
            groups = weight.float().unflatten(1, (-1, GROUP))
            scales = groups.abs().amax(2) / 8
            codes = (groups / scales[..., None] + 8).round().flatten(1).to(torch.uint8)
            pairs = codes[:, ::2] << 4 | codes[:, 1::2]
            self.packed = torch.ops.aten._convert_weight_to_int4pack(pairs, 8)
            self.scales = torch.stack([scales.T, 0 * scales.T], 2).to(weight.dtype).contiguous()

    def __call__(self, x: Any) -> Any:
        if self.packed is None:
            return F.linear(x, self.weight)
        y = torch.ops.aten._weight_int4pack_mm(x.flatten(0, -2), self.packed, GROUP, self.scales)
        return y.view(*x.shape[:-1], -1)


def on_int4_grid(rows: int, columns: int) -> Any:
    """Weights that int4 holds exactly, so that both sides multiply by the same numbers."""
    codes = torch.randint(-7, 8, (rows, columns // GROUP, GROUP), dtype=torch.int8)
    codes[..., 0] = -8  # which fixes the group's scale
    exponent = round(-2 - 0.5 * (columns.bit_length() - 1))
    return (codes * 2.0 ** (exponent - torch.randint(0, 2, (*codes.shape[:2], 1)))).flatten(1)


@dataclass
class Mlp:
    gate_up: Linear
    down: Linear

    def __call__(self, x: Any) -> Any:
        gate, up = self.gate_up(x).chunk(2, -1)
        return self.down(F.silu(gate) * up)


@dataclass
class Experts:
    router: Any
    gate_up: Any  # [experts, 2 * hidden, width]
    down: Any
    chosen: int

    def __call__(self, x: Any) -> Any:
        rows = x.flatten(0, -2)
        shares, experts = F.linear(rows, self.router).float().softmax(-1).topk(self.chosen)
        y = self.gathered(rows, experts) if len(rows) == 1 else self.grouped(rows, experts)
        return (y * shares[..., None].to(y.dtype)).sum(1).view_as(x)

    def gathered(self, rows: Any, experts: Any) -> Any:
        """Inductor fuses each gather into its matrix-vector product."""
        gate, up = torch.einsum("ti,teoi->teo", rows, self.gate_up[experts]).chunk(2, -1)
        return torch.einsum("teo,teio->tei", F.silu(gate) * up, self.down[experts])

    def grouped(self, rows: Any, experts: Any) -> Any:
        ranked, order = experts.flatten().sort()
        every = torch.arange(len(self.router), device=rows.device)
        ends = torch.searchsorted(ranked, every, right=True, out_int32=True)
        gate, up = grouped_product(rows[order // self.chosen], self.gate_up, ends).chunk(2, -1)
        y = grouped_product(F.silu(gate) * up, self.down, ends)
        return y[order.argsort()].unflatten(0, experts.shape)


def grouped_product(x: Any, weights: Any, ends: Any) -> Any:
    if x.is_cuda and x.dtype == torch.bfloat16:
        return torch._grouped_mm(x, weights.mT, offs=ends)
    parts = x.tensor_split(ends[:-1].tolist())
    return torch.cat([F.linear(part, weight) for part, weight in zip(parts, weights, strict=True)])


@dataclass
class Layer:
    norms: list[Any]
    qk_norms: list[Any]
    qkv: Linear
    output: Linear
    mlp: Mlp | Experts
    keys: Any
    values: Any


def rotate(x: Any, turn: Any) -> Any:
    a, b = x.float().chunk(2, -1)
    return torch.cat([a * turn[0] - b * turn[1], b * turn[0] + a * turn[1]], -1).to(x.dtype)


class Decoder(Peer):
    def __init__(self, workload: Workload, dtype: Any, weights: Weights | None) -> None:
        super().__init__(workload, dtype, weights)
        c, tokens = workload.config, workload.dims["T"]
        self.width, self.size, self.eps = c["hidden_size"], c["head_dim"], c["rms_norm_eps"]
        self.splits = [self.width, *[c["num_key_value_heads"] * self.size] * 2]
        self.table = self.weight(
            "model.embed_tokens.weight", lambda: torch.randn(c["vocab_size"], self.width)
        )
        self.layers = [self.layer(f"model.layers.{i}") for i in range(c["num_hidden_layers"])]
        self.last_norm = self.vector("model.norm.weight", self.width, 1)
        self.head = self.linear(self.width, {"lm_head": c["vocab_size"]})

        self.slots = torch.arange(workload.dims["CONTEXT"])
        angles = self.slots[:, None] * c["rope_theta"] ** (
            -torch.arange(0, self.size, 2) / self.size
        )
        self.turns = torch.stack([angles.cos(), angles.sin()])
        self.args = on_device(workload.prompt())["input_ids"], torch.arange(tokens)
        self.freezing = False  # which would take the cache for a constant
        if workload.entry == "decode":
            self.call(*self.args)
            self.args = on_device(workload.inputs())["input_ids"][:, None], torch.tensor([tokens])

    def linear(self, columns: int, rows: dict[str, int]) -> Linear:
        """Several projections of one input, joined."""
        parts = [
            self.weight(f"{name}.weight", lambda count=count: on_int4_grid(count, columns))
            if self.workload.int4
            else self.matrix(f"{name}.weight", count, columns)
            for name, count in rows.items()
        ]
        return Linear(torch.cat(parts), self.workload.int4)

    def mlp(self, path: str) -> Mlp:
        hidden = self.workload.config["intermediate_size"]
        return Mlp(
            self.linear(self.width, {f"{path}.gate_proj": hidden, f"{path}.up_proj": hidden}),
            self.linear(hidden, {f"{path}.down_proj": self.width}),
        )

    def experts(self, path: str) -> Experts:
        c = self.workload.config
        each = [self.mlp(f"{path}.experts.{i}") for i in range(c["num_experts"])]
        return Experts(
            self.matrix(f"{path}.gate.weight", len(each), self.width),
            torch.stack([mlp.gate_up.weight for mlp in each]),
            torch.stack([mlp.down.weight for mlp in each]),
            c["num_experts_per_tok"],
        )

    def layer(self, path: str) -> Layer:
        dims, routed = self.workload.dims, self.workload.family == "moe"
        cache = (dims["B"], self.splits[1] // self.size, dims["CONTEXT"], self.size)
        sizes = {f"{path}.self_attn.{n}": size for n, size in zip("qkv", self.splits, strict=True)}
        norms = ("input_layernorm", "post_attention_layernorm")
        qk = list(sizes.items())[:2] if routed else []
        return Layer(
            norms=[self.vector(f"{path}.{name}.weight", self.width, 1) for name in norms],
            qk_norms=[self.vector(f"{name}_norm.weight", size, 1) for name, size in qk],
            qkv=self.linear(self.width, {f"{name}_proj": size for name, size in sizes.items()}),
            output=self.linear(self.width, {f"{path}.self_attn.o_proj": self.width}),
            mlp=(self.experts if routed else self.mlp)(f"{path}.mlp"),
            keys=torch.zeros(cache, dtype=self.dtype),
            values=torch.zeros(cache, dtype=self.dtype),
        )

    def norm(self, x: Any, gain: Any) -> Any:
        return F.rms_norm(x, gain.shape, gain, self.eps)

    def attend(self, layer: Layer, x: Any, positions: Any, turn: Any, mask: Any) -> Any:
        q, k, v = layer.qkv(x).split(self.splits, -1)
        if layer.qk_norms:
            q, k = self.norm(q, layer.qk_norms[0]), self.norm(k, layer.qk_norms[1])
        q, k, v = (part.unflatten(2, (-1, self.size)).transpose(1, 2) for part in (q, k, v))
        q, k = rotate(q, turn), rotate(k, turn)
        layer.keys[:, :, positions], layer.values[:, :, positions] = k, v
        if len(positions) > 1:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return y.transpose(1, 2).flatten(2)
        grouped = q.reshape(*k.shape[:2], -1, self.size)  # a kv head's queries, as its rows
        y = F.scaled_dot_product_attention(grouped, layer.keys, layer.values, attn_mask=mask)
        return y.reshape(x.shape)

    def call(self, *args: Any) -> Any:
        ids, positions = args
        x, turn = self.table[ids], self.turns[:, positions]
        mask = (self.slots <= positions[-1:]).view(1, 1, 1, -1)
        for layer in self.layers:
            seen = self.attend(layer, self.norm(x, layer.norms[0]), positions, turn, mask)
            x = x + layer.output(seen)
            x = x + layer.mlp(self.norm(x, layer.norms[1]))
        return self.head(self.norm(x[:, -1], self.last_norm))

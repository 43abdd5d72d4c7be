"""The server's throughput, beside transformers' continuous batching."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from bench.workloads import LLAMA_1B, LLAMA_8B
from harness import INGOT, MODELS, ROOT, execute

sys.path.append(str(ROOT / "runtime/python"))

import ingot
from ingot.serve.engine import GREEDY, Engine, Request, Sampling
from ingot.serve.steps import Steps

PAGE = 16
BARE_STEPS = 64
WARM = Sampling(temperature=0.8, top_k=40, top_p=0.95, repetition_penalty=1.1)
MINIATURE = {"num_hidden_layers": 1, "hidden_size": 64, "intermediate_size": 64, "vocab_size": 200}
MINIATURE |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}


@dataclass(frozen=True)
class Load:
    config: dict[str, Any]
    lengths: int  # of every prompt, and of every answer
    together: int  # requests in a step; three times as many arrive at once
    flags: tuple[str, ...] = ()

    def prompts(self, count: int, seed: int) -> list[list[int]]:
        rng = np.random.default_rng(seed)
        return list(rng.integers(0, self.config["vocab_size"], (count, self.lengths)).tolist())

    @property
    def pages(self) -> int:
        return self.together * -(-2 * self.lengths // PAGE)


LOADS = {
    "serve-1b": Load(LLAMA_1B, 128, 256),
    "serve-8b": Load(LLAMA_8B, 128, 256),
    "serve-8b-long": Load(LLAMA_8B, 1000, 128),
}
LOADS |= {
    f"{name}-fp8": replace(LOADS[name], flags=("--quantize", "fp8", "--cache-dtype", "fp8"))
    for name in ("serve-8b", "serve-8b-long")
}


def build(load: Load, folder: Path, flags: Sequence[str]) -> Path:
    (folder / "config.json").write_text(json.dumps(load.config))
    dims = {"SERVE": "true", "CONTEXT": 2 * load.lengths, "PAGE": PAGE, "PAGES": load.pages}
    dims |= {"REQUESTS": load.together, "TOKENS": 8 * load.together}
    execute(
        *(INGOT, "build", MODELS / "llama.ingot", "--random-weights", "--dtype", "bf16"),
        *("--config", folder / "config.json", *(f"-D{name}={x}" for name, x in dims.items())),
        *(*load.flags, *flags, "-o", folder / "build"),
    )
    return folder / "build"


def engine_rate(engine: Engine, prompts: list[list[int]], sampling: Sampling = GREEDY) -> float:
    """Generated tokens a second, from the first request's arrival to the last one's end."""
    start, tokens = time.perf_counter(), 0
    for seed, prompt in enumerate(prompts):
        engine.add(Request(prompt, len(prompt), sampling._replace(seeds=seed)))
    while engine.busy:
        tokens += sum(event.finish != "error" for event in engine.step())
    assert tokens == sum(map(len, prompts)) and not engine.counts["reused_tokens"]
    return tokens / (time.perf_counter() - start)


def bare_rate(steps: Steps, load: Load) -> float:
    """Of one sequence's decode steps, halfway through its answer, with no engine between them."""
    row = {"input_ids": 0, "positions": 3 * load.lengths // 2, "lengths": 1, "forced_ids": -1}
    row |= {"prompt_lengths": load.lengths, **GREEDY._asdict()}
    inputs, pages = {name: [x] for name, x in row.items()}, [range(load.pages // load.together)]
    steps.queue(inputs, pages)
    steps.read()
    start = time.perf_counter()
    steps.queue(inputs, pages)
    for _ in range(BARE_STEPS - 1):
        steps.queue(inputs, pages)
        steps.read()
    steps.read()
    return BARE_STEPS / (time.perf_counter() - start)


def one_client(load: Load, program: Path, target: str) -> tuple[float, float]:
    """The seconds from the server's start to its first answer; then the tokens a second that one
    client is streamed. Each token is a word, so that each makes an event."""
    import openai  # noqa: F401 (before the clock starts)
    from tokenizers import Tokenizer, models

    from serving.subject import serving

    words = {f"w{i}": i for i in range(load.config["vocab_size"])}
    Tokenizer(models.WordLevel(words, "w0")).save(str(program / "tokenizer.json"))
    settings = {"model": "", "temperature": 0, "extra_body": {"ignore_eos": True}}
    first, second = load.prompts(2, 5)
    start = time.perf_counter()
    with serving(program, program.parent / "log", "--target", target, "--threads=0") as server:
        complete: Any = partial(server.client.completions.create, **settings, stream=True)
        list(complete(prompt=first, max_tokens=1))
        ready = time.perf_counter()
        events = list(complete(prompt=second, max_tokens=load.lengths))
        seconds = time.perf_counter() - ready
    assert len("".join(event.choices[0].text for event in events).split()) == load.lengths
    return ready - start, load.lengths / seconds


def transformers_rate(load: Load, prompts: list[list[int]], device: str) -> float:
    """The second of two runs on one manager, so that its graphs are captured."""
    import torch
    import transformers

    with torch.device(device):
        config = transformers.LlamaConfig(**load.config)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    settings = transformers.GenerationConfig(max_new_tokens=load.lengths, eos_token_id=-1)
    batching = transformers.ContinuousBatchingConfig(
        num_blocks=2 * load.together * -(-2 * load.lengths // 256),
        max_batch_tokens=8 * load.together,
    )
    model.generate_batch(
        load.prompts(load.together, 9), settings, batching, persistent_manager=True
    )
    start = time.perf_counter()
    results = model.generate_batch(prompts, settings, batching, warmup=False)
    tokens = sum(len(result.generated_tokens) for result in results.values())
    assert tokens == sum(map(len, prompts))
    return tokens / (time.perf_counter() - start)


def measure(name: str, folder: Path, options: Namespace) -> str:
    load = LOADS[name]
    if options.miniature:
        load = Load(LLAMA_1B | MINIATURE, 8, 4, load.flags)
    start = time.perf_counter()
    program = build(load, folder, ["--target", options.target, *options.flags])
    built = time.perf_counter()
    together, count = load.together, 3 * load.together
    with ingot.load(program) as model:
        engine = Engine.of(model)
        engine_rate(engine, [prompt[:PAGE] for prompt in load.prompts(together, 0)])
        rates = {
            f"{count} requests, greedy": engine_rate(engine, load.prompts(count, 1)),
            f"{together} requests, sampled": engine_rate(engine, load.prompts(together, 2), WARM),
            "16 requests": engine_rate(engine, load.prompts(16, 3)),
            "one request": engine_rate(engine, load.prompts(1, 4)),
            "one request's bare steps": bare_rate(engine.steps, load),
        }
        engine.close()
    ready, rates["one request over HTTP"] = one_client(load, program, options.target)
    if options.peers and not load.flags:
        peer = transformers_rate(load, load.prompts(count, 1), options.target)
        rates[f"{count} requests, transformers' generate_batch"] = peer
    return "\n".join(
        [
            f"| {name}: {load.lengths} tokens in and out | tokens/s |\n|---|---|",
            *(f"| {what} | {rate:,.0f} |" for what, rate in rates.items()),
            f"{name}: built in {built - start:.1f} s, and first answers after {ready:.1f} s",
        ]
    )

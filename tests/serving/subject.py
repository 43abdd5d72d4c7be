"""The small decoder that is served, and a server in a process of its own."""

from __future__ import annotations

import contextlib
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

import tokenizers
import transformers

from folders import defines
from harness import INGOT, QUICK, ROOT, TIMEOUT_S

V, POISON, CONTEXT = 300, 299, 48
SIZES = [
    *defines(SERVE="true", CONTEXT=CONTEXT, PAGE=4, PAGES=24, REQUESTS=6, TOKENS=20),
    "--classes=1",
]
WARY = f"""import "llama.ingot"
families = ["llama"]
fn adjust_embeddings(x) {{
    found = all(x[0] == param(model.embed_tokens.weight)[{POISON}], -1)
    require(not (found[1:] and found[:-1]), "that pair is unwelcome")
    return x
}}
"""
TEMPLATE = """{% for m in messages %}
    {% if m.role == 'tool' %}{{ raise_exception('no tools here') }}{% endif %}
{{ bos_token + m.role[0] }}{% generation %}{{ m.content | tojson }}{% endgeneration %}
{% endfor %}
{% if add_generation_prompt %}{{ bos_token }}a{% endif %}"""
COMMAND = [sys.executable, "-m", "ingot.serve"]
ENVIRONMENT = {
    **os.environ,
    **QUICK,
    "INGOT": str(INGOT),
    "PYTHONPATH": f"{ROOT}/runtime/python:{os.environ.get('PYTHONPATH', '')}".rstrip(":"),
}


def save_tokenizer(folder: Path) -> None:
    """Bytes, so that many tokens are parts of characters; and a few pairs of letters."""
    special = ["<s>", "<pad>", "</s>"]
    merges = [(a, b) for a in "thesnio" for b in "aeiotr"][: V - 259]
    words = [
        *special,
        *sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()),
        *map("".join, merges),
    ]
    inner = tokenizers.Tokenizer(tokenizers.models.BPE({w: i for i, w in enumerate(words)}, merges))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", pair="<s> $A </s> $B:1", special_tokens=[("<s>", 0), ("</s>", 2)]
    )
    names = dict(zip(["bos_token", "pad_token", "eos_token"], special, strict=True))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner,
        chat_template=TEMPLATE,
        model_input_names=["input_ids", "token_type_ids", "attention_mask"],
        **names,
    ).save_pretrained(folder)


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + TIMEOUT_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


class Server:
    KEY = "sesame"

    def __init__(self, process: subprocess.Popen[bytes], port: int) -> None:
        import openai

        self.process, self.port, self.url = process, port, f"http://127.0.0.1:{port}"
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1",
            api_key=self.KEY,
            max_retries=0,
            http_client=openai.DefaultHttpxClient(trust_env=False),
        )

    def fetch(self, path: str, body: Any = None, key: str | None = KEY) -> tuple[int, str]:
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        request = Request(self.url + path, data, {"Authorization": f"Bearer {key}"} if key else {})
        try:
            with build_opener(ProxyHandler({})).open(request, timeout=TIMEOUT_S) as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def metrics(self) -> dict[str, float]:
        lines = [line.rsplit(" ", 1) for line in self.fetch("/metrics")[1].splitlines()]
        return {name: float(value) for name, value in lines if not name.startswith("#")}

    def is_idle(self) -> bool:
        now = self.metrics()
        busy = now["ingot_running"] or now["ingot_waiting"]
        return not busy and now["ingot_free_pages"] == now["ingot_pages"]


@contextlib.contextmanager
def serving(folder: Path, log: Path, *flags: object) -> Iterator[Server]:
    """At the end, SIGTERM must stop it cleanly, and it must have logged no exception."""
    usual = ("--port=0", "--target=cpu", "--threads=1", "--api-key", Server.KEY)
    words = [*COMMAND, folder, *usual, *flags]
    with log.open("w") as file:
        process = subprocess.Popen(list(map(str, words)), stderr=file, env=ENVIRONMENT)
    try:
        eventually(lambda: process.poll() is not None or " is at " in log.read_text())
        found = re.search(r"is at http://127.0.0.1:(\d+)", log.read_text())
        assert found, log.read_text()
        yield Server(process, int(found[1]))
        process.terminate()
        assert process.wait(TIMEOUT_S) == 0 and "Traceback" not in log.read_text(), log.read_text()
    finally:
        process.kill()
        process.wait()

"""The serving form and the engine that drives it, against transformers. No HTTP."""

import json
import sys
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

import ingot
from folders import DECODER, VOCABULARY, defines, reference, tiny
from harness import MODELS, QUICK, ROOT, execute
from ingot.serve.engine import Engine, Request, Sampling
from ingot.serve.pages import Pages
from models.test_families import FAMILIES
from serving.drive import mixed_requests, run
from serving.subject import POISON, SIZES, V


@pytest.fixture(scope="module")
def program(build):
    return ingot.load(build, threads=1)


@pytest.fixture(params=[pytest.param("in turn", marks=pytest.mark.slow), "overlapped"])
def engine(program, request):
    engine = Engine.of(program.clone())
    engine.steps.overlaps = request.param == "overlapped"
    yield engine
    assert not engine.busy and engine.pages.free == engine.pages.count


def scores_of(model, tokens):
    return model(torch.tensor([tokens])).logits[0].float().log_softmax(-1).numpy()


def errors_of(model, prompts, answers):
    """Of a greedy token's log-probability, and of that from the best one's."""
    errors = []
    for prompt, (tokens, logprobs) in zip(prompts, answers, strict=True):
        scores = scores_of(model, prompt + tokens)[len(prompt) - 1 : -1]
        errors += [
            *abs(scores[range(len(tokens)), tokens] - logprobs),
            *abs(scores.max(1) - logprobs),
        ]
    return errors


def worst_error(model, prompts, answers):
    return max(errors_of(model, prompts, answers))


def answers_of(events):
    return [([e.token for e in own], [e.logprob for e in own]) for own in events]


def test_neighbours_chunks_reuse_and_eviction_change_nothing(llama, engine):
    requests = mixed_requests(30, POISON, 48)
    prompts = [request.tokens[:] for request in requests]
    events = run(engine, requests)
    assert [len(own) for own in events] == [r.end - r.prompt_length for r in requests]
    assert worst_error(llama[0], prompts, answers_of(events)) < 1e-4
    assert engine.counts["evictions"] and engine.counts["reused_tokens"]
    assert engine.counts["steps"] < engine.counts["generated_tokens"] / 2


def test_a_stop_token_ends_a_request(engine):
    (free,) = run(engine, [Request([5, 6, 7], 12)])
    stop = free[5].token
    (stopped,) = run(engine, [Request([5, 6, 7], 12, stop_ids={stop})])
    tokens = [e.token for e in free]
    assert [e.token for e in stopped] == tokens[: tokens.index(stop) + 1]
    assert (free[-1].finish, stopped[-1].finish) == ("length", "stop")


def test_a_prompt_is_scored(llama, engine):
    prompt = list(range(10, 33))
    run(engine, [Request(prompt, 1)])  # what is cached is of no use for scores
    requests = [Request(prompt, n, alternatives=3, scores_prompt=True) for n in (0, 2)]
    for request, events in zip(requests, run(engine, requests), strict=True):
        scores = scores_of(llama[0], request.tokens)[:-1]
        assert [e.token for e in events] == request.tokens[1:]
        expected = scores[range(len(scores)), request.tokens[1:]]
        np.testing.assert_allclose([e.logprob for e in events], expected, atol=1e-4)
        assert [[i for i, _ in e.alternatives] for e in events] == np.argsort(-scores)[
            :, :3
        ].tolist()


def check_penalties(model, engine):
    settings = [(1.6, 0, 0), (1, 0, 0), (1, -0.7, 0), (1, 0, -2), (0.5, 0.6, -1.5)]
    prompt = [9, 4, 9, 200, 31]
    requests = [Request(prompt, 20, Sampling(0, 0, 1, *own)) for own in settings]
    for own, request, events in zip(settings, requests, run(engine, requests), strict=True):
        logits = model(torch.tensor([request.tokens])).logits[0]
        for end, event in enumerate(events, len(prompt)):
            history = torch.tensor([request.tokens[:end]])
            scale = transformers.RepetitionPenaltyLogitsProcessor(float(own[0]))
            times = history[0, len(prompt) :].bincount(minlength=V)
            scores = (
                scale(history, logits[end - 1, None])[0] - own[1] * times - own[2] * (times > 0)
            )
            assert event.token == scores.argmax()
            assert event.logprob == pytest.approx(float(scores.log_softmax(0).max()), abs=1e-4)
    assert max(Counter(requests[2].tokens).values()) > 3


def test_penalties(llama, engine):
    check_penalties(llama[0], engine)


def expected_shares(logits, temperature, top_k, top_p):
    scores = logits[None] / temperature
    if top_k:
        scores = transformers.TopKLogitsWarper(top_k)(None, scores)
    return transformers.TopPLogitsWarper(top_p)(None, scores)[0].double().softmax(0).numpy()


# Beyond the 64 likeliest tokens, top-k and top-p each take another path.
SETTINGS = [(0.7, 0, 1.0), (1.0, 5, 1.0), (4.0, 70, 1.0), (0.5, 0, 0.6), (4.0, 0, 0.4)]
SETTINGS += [(2.0, 30, 0.7), (4.0, 150, 0.6)]


def check_draws(model, engine, count):
    requests = [Request([8], 1, Sampling(*own, seeds=i)) for i in range(count) for own in SETTINGS]
    tokens = np.reshape([own[0].token for own in run(engine, requests)], (count, -1))
    logits = model(torch.tensor([[8]])).logits[0, 0]
    for own, drawn in zip(SETTINGS, tokens.T, strict=True):
        shares, counts = expected_shares(logits, *own), np.bincount(drawn, minlength=V)
        assert not counts[shares == 0].any() and counts[shares * count > 9].all(), own
        kept = np.argsort(-shares)[: np.count_nonzero(shares)]
        groups = np.array_split(kept, 5)
        observed, expected = ([x[g].sum() for g in groups] for x in (counts, shares * count))
        statistic = np.sum(np.subtract(observed, expected) ** 2 / expected)
        assert statistic < 23.5, own  # chi-squared of 4 degrees passes this once in 10,000


@pytest.mark.parametrize("count", [80, pytest.param(1200, marks=pytest.mark.slow)])
def test_draws_follow_transformers_distribution(llama, program, count):
    check_draws(llama[0], Engine.of(program.clone()), count)


def test_a_draw_depends_only_on_its_seed(engine):
    def seeded(seed):
        return Request([3, 4, 5], 25, Sampling(1.5, 100, 0.9, 1.1, seeds=seed))

    (alone,) = run(engine, [seeded(-7)])
    *_, among, other = run(engine, [*mixed_requests(8, POISON, 48), seeded(-7), seeded(8)])
    assert answers_of([alone])[0][0] == answers_of([among])[0][0] != answers_of([other])[0][0]


def test_a_fault_spoils_only_its_request(llama, engine):
    requests = mixed_requests(9, POISON, 48)
    prompts = [request.tokens[:] for request in requests]
    bad = [Request([POISON] * 3, 5), Request([1] * 30 + [POISON] * 3, 5)]
    events = run(engine, [requests[0], bad[0], *requests[1:6], bad[1], *requests[6:]])
    for (event,) in events.pop(7), events.pop(1):
        assert event.finish == "error" and "that pair is unwelcome" in event.error
    assert worst_error(llama[0], prompts, answers_of(events)) < 1e-4


def test_a_request_that_is_cancelled_frees_its_pages(llama, engine):
    requests = [Request([i + 3] * 9, 30) for i in range(9)]
    for request in requests:
        engine.add(request)
    for request in requests[:0:-1]:
        engine.step()
        engine.cancel(request)
    assert engine.pages.count - engine.pages.free == len(requests[0].pages)
    while engine.busy:
        assert all(event.request is requests[0] for event in engine.step())
    expected = scores_of(llama[0], requests[0].tokens)[8:-1].argmax(1)
    assert requests[0].tokens[9:] == expected.tolist()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input_ids": [V, 1]}, "a token id is out of range"),
        ({"input_ids": [-7, 1]}, "out of range"),
        ({"lengths": [1]}, "every token a request"),
        ({"positions": [47], "pages": [range(12)]}, "CONTEXT is 48|longer than its 12 pages"),
        ({"pages": [[24] * 12]}, "a page is out of range"),
        ({"top_p": [0]}, "top_p above 0"),
        ({"forced_ids": [V]}, "a forced id"),
    ],
)
def test_the_entry_refuses(program, change, message):
    inputs = {name: [x] for name, x in Sampling()._asdict().items()}
    inputs |= {"input_ids": [1, 2], "positions": [0], "lengths": [2], "prompt_lengths": [2]}
    inputs |= {"forced_ids": [-1], "pages": [[0] + [-1] * 11]}
    model = program.clone()
    with pytest.raises(ingot.Fault, match=message):
        model.step(**inputs | change)
    assert model.step(**inputs)[-1] == 1


def test_a_step_runs_the_smallest_class_that_has_room(compiler):
    """The layers, which are most of the work, have both dims along their outermost axis."""
    flags = ("-DSERVE=true", "-DLAYERS=2", "-DVOCAB=512", "--dtype=bf16", "--target=cuda")
    step, _ = compiler.plan(MODELS / "llama.ingot", *flags, "--arch=sm_90a")["entries"]
    tokens = [each["bounds"]["TOKENS"] for each in step["classes"]]
    assert tokens[:2] == [1, 4] and tokens == sorted(tokens)


def test_the_least_recently_used_pages_go_first():
    pages, keys = Pages(4, 2), {name: [] for name in "ab"}
    for name, tokens in ("a", [1, 2, 3, 4]), ("b", [3, 4]):
        pages.extend_keys(keys[name], tokens, len(tokens))
        own, found = pages.take(len(keys[name]), keys[name])
        assert found == 0
        for page, key in zip(own, keys[name], strict=True):
            pages.publish(page, key)
        pages.release(own)
    pages.release(pages.take(2)[0])
    assert (pages.take(2, keys["a"])[1], pages.take(1, keys["b"])[1]) == (1, 1)
    assert pages.take(2) is None and pages.free == 1


@pytest.mark.slow
def test_a_build_for_a_fixed_batch_is_served_too(llama):
    model, folder, compiler = llama
    engine = Engine.of(ingot.load(compiler.build(folder, *defines(B=3, T=8, CONTEXT=48)).folder))
    requests = mixed_requests(8, V, 48)
    prompts = [request.tokens[:] for request in requests]
    assert worst_error(model, prompts, answers_of(run(engine, requests))) < 1e-4
    check_penalties(model, engine)
    check_draws(model, engine, 150)


@pytest.mark.slow
@pytest.mark.parametrize("tokens", [1, 5])
def test_one_request_at_a_time(llama, tokens):
    model, folder, compiler = llama
    flags = defines(SERVE="true", CONTEXT=24, REQUESTS=1, TOKENS=tokens)
    engine = Engine.of(ingot.load(compiler.build(folder, *flags, "--classes=1").folder, threads=1))
    requests = mixed_requests(4, V, 24)
    prompts = [request.tokens[:] for request in requests]
    assert worst_error(model, prompts, answers_of(run(engine, requests))) < 1e-4


@pytest.mark.slow
def test_pages_that_held_nans_spoil_no_later_request(compiler):
    model, folder = tiny(compiler, "LlamaForCausalLM", **DECODER | {"vocab_size": V})
    model.requires_grad_(False).model.embed_tokens.weight[POISON] = torch.nan
    model.save_pretrained(folder)
    compiler.env |= QUICK
    engine = Engine.of(ingot.load(compiler.build(folder, *SIZES).folder, threads=1))
    requests = mixed_requests(8, POISON, 48)
    prompts = [request.tokens[:] for request in requests]
    events = run(engine, [*(Request([POISON] * 30, 4) for _ in range(3)), *requests])
    assert all("not finite" in event.error for (event,) in events[:3])
    assert worst_error(model, prompts, answers_of(events[3:])) < 1e-4


@pytest.mark.slow
def test_an_idle_slot_spoils_no_request(compiler):
    """The first stops at Phi-3's trained length, where its slot can take no further token."""
    compiler.env |= QUICK
    folder = FAMILIES["phi3"].folder(compiler)
    engine = Engine.of(ingot.load(compiler.build(folder, *defines(B=2, T=8, CONTEXT=16)).folder))
    long, short = run(engine, [Request([3] * 7, 5), Request([4], 6)])
    assert "LongRoPE" in long[-1].error and short[-1].finish == "length"
    assert worst_error(reference(folder), [[4]], answers_of([short])) < 2e-4


DECODERS = [name for name, case in FAMILIES.items() if "CausalLM" in case.architecture]
DECODERS += ["gemma3", "gpt2"]


@pytest.mark.slow
@pytest.mark.parametrize("family", DECODERS)
def test_every_decoder_has_a_serving_form(compiler, family):
    """Prompts are longer than Phi-3's trained length, so that it takes the long factors."""
    compiler.env |= QUICK
    folder, long = FAMILIES[family].folder(compiler), defines(LONG_ROPE="true") * (family == "phi3")
    engine = Engine.of(ingot.load(compiler.build(folder, *SIZES, *long).folder, threads=1))
    requests = [r for r in mixed_requests(12, VOCABULARY, 48) if r.prompt_length > 8]
    prompts = [request.tokens[:] for request in requests]
    assert worst_error(reference(folder), prompts, answers_of(run(engine, requests))) < 2e-4


@pytest.mark.slow
def test_each_kernel_of_a_step_is_checked(llama, target):
    """Rows with every kind of setting, and room to spare that a guarded build poisons."""
    settings = [Sampling(), Sampling(4, 150, 0.6, 1.3), Sampling(1, 5, 0.9, 1, 0.5, 0.5, 7)]
    dtypes = ["f4", "i4", "f4", "f4", "f4", "f4", "i8"]
    columns = zip(Sampling._fields, dtypes, *settings, strict=True)
    inputs = {name: np.array(values, dtype) for name, dtype, *values in columns}
    counts = {"input_ids": [5, 9, 9, 4, 9, 8, 7, 7], "positions": [0] * 3, "lengths": [1, 5, 2]}
    counts |= {"prompt_lengths": [1, 2, 1], "forced_ids": [-1] * 3}
    inputs |= {name: np.int32(values) for name, values in counts.items()}
    inputs["pages"] = np.arange(36, dtype="i4").reshape(12, 3).T
    target.env |= QUICK
    target.check(llama[1], *SIZES, "--entries", "step", "--guard", inputs=inputs)


def test_longrope_must_be_one_rotation(compiler):
    folder = FAMILIES["phi3"].folder(compiler)
    assert "-D LONG_ROPE=true" in compiler.error(folder, *SIZES)


def served(compiler, build, count, context):
    """In a process of its own, which has the compiler's driver."""
    env = compiler.env | {"PYTHONPATH": f"{ROOT}/tests:{ROOT}/runtime/python"}
    words = (sys.executable, "-m", "serving.drive", build.folder, count, 50, context)
    prompts = [request.tokens for request in mixed_requests(count, 50, context)]
    return prompts, json.loads(execute(*words, env=env).stdout)


def assert_each_graph_is_patched_once(report):
    """A class learns the engine's addresses at its first step, and they never change."""
    assert report["steps_that_patched"] < report["graphs"] < report["steps"]


@pytest.mark.gpu
def test_on_a_gpu(gpu):
    sizes = {"vocab_size": 3000, "hidden_size": 256, "intermediate_size": 256}
    model, folder = tiny(gpu, "LlamaForCausalLM", **DECODER | sizes)
    flags = defines(SERVE="true", CONTEXT=256, PAGES=120, REQUESTS=24, TOKENS=160)
    prompts, report = served(
        gpu, gpu.build(folder, *flags, "--dtype", "f16", "--classes", 3), 60, 256
    )
    assert worst_error(model.requires_grad_(False), prompts, report["answers"]) < 0.03
    assert report["evictions"] and report["reused_tokens"]
    assert_each_graph_is_patched_once(report)
    assert report["sampled_alone"] == report["sampled_again"]


def in_e4m3(x):
    scales = x.abs().amax(-1, keepdim=True) / 448
    return (x / scales).to(torch.float8_e4m3fn).float() * scales


def with_fp8_layers(model):
    for layer in model.requires_grad_(False).model.layers.modules():
        if isinstance(layer, torch.nn.Linear):
            layer.weight.copy_(in_e4m3(layer.weight))
            layer.register_forward_pre_hook(lambda _, inputs: in_e4m3(*inputs))
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("cache", "bound"), [((), 0.025), (("--cache-dtype", "fp8"), 0.06)])
def test_in_fp8(device, cache, bound):
    """Steps of many tokens multiply codes, and those of few widen them. A near tie that falls the
    other way moves one token's scores about as far as all rounding does, hence the median."""
    sizes = {"vocab_size": V, "head_dim": 64, "num_hidden_layers": 1}
    model, folder = tiny(device, "LlamaForCausalLM", **DECODER | sizes)
    flags = defines(SERVE="true", CONTEXT=64, PAGES=8, REQUESTS=4, TOKENS=40)
    build = device.build(
        folder, *flags, "--dtype", "f16", "--quantize", "fp8", *cache, "--classes", 2
    )
    assert any("e4m3*e4m3" in kernel["problem"] for kernel in build.plan["kernels"])
    prompts, report = served(device, build, 6, 64)
    errors = errors_of(with_fp8_layers(model), prompts, report["answers"])
    assert np.median(errors) < bound and max(errors) < 0.4
    assert report["sampled_alone"] == report["sampled_again"]


@pytest.mark.slow
def test_on_the_emulator(emulated):
    model, folder = tiny(
        emulated, "LlamaForCausalLM", **DECODER | {"vocab_size": V, "head_dim": 64}
    )
    flags = defines(SERVE="true", CONTEXT=64, PAGES=8, REQUESTS=4, TOKENS=40)
    build = emulated.build(folder, *flags, "--dtype", "f16", "--classes", 3)
    prompts, report = served(emulated, build, 6, 64)
    assert worst_error(model.requires_grad_(False), prompts, report["answers"]) < 0.03
    assert_each_graph_is_patched_once(report)
    assert report["sampled_alone"] == report["sampled_again"]

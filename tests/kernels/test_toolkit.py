"""Every shipped model and every kernel family goes through the real NVRTC and ptxas.

The emulator compiles kernels with g++, which accepts things that they do not.
"""

import re

import pytest

from harness import MODELS, ROOT
from solutions import tunings

# One layer of each, at widths that still get the kernels of the full model.
LANGUAGE = "-DLAYERS=1 -DVOCAB=512 -DD=512 -DH=8 -DFFN=512 -DT=128 --dtype bf16"
SLOW = [
    "bert sm_90a -DLAYERS=1 -DVOCAB=512 -DB=32 --dtype f16",
    "bert sm_80 -DLAYERS=1 -DVOCAB=512 -DT=384 --dtype bf16",
    "vit sm_90a -DLAYERS=1 --dtype f32",
    f"moe sm_90a {LANGUAGE} -DEXPERTS=16",
    "dlrm sm_90a -DROWS=100 --dtype f16",
]
BUILDS = [
    "bert sm_90a -DLAYERS=1 -DVOCAB=512 --dtype f16",
    "resnet sm_90a --config {resnet} --dtype f16",
    f"llama sm_90a {LANGUAGE} --quantize int4",
    f"gpt2 sm_80 {LANGUAGE}",
    "gauc sm_90a",
    "digits sm_80",
    *SLOW,
]
# A problem for the families whose names start so.
PRODUCT = "entry f(x: f16[%d, 512]) -> (y) { return linear(weights.w, x, 1024) }"
CONVOLUTION = """entry f(x: f32[8, 256, 28, 28]) -> (y) {
    return conv(x, param(weights.w, [%d, %d, 3, 3]), padding = 1, groups = %d)
}"""
PROBLEMS = {
    "top_k": "entry f(x: f32[2, 50000]) -> (values, places) { return topk(x, 8) }",
    "select_few": "entry f(x: f32[5000, 200]) -> (values, places) { return topk(x, 2) }",
    "radix": "entry f(x: f32[4, 50000]) -> (y) { return argsort(x) }",
    "sort": "entry f(x: f32[4, 500]) -> (y) { return argsort(x) }",
    "tiles": "entry f(x: f32[2048, 2048]) -> (y) { return x.T }",
    "columns": "entry f(x: f32[8192, 1024]) -> (y) { return sum(x, 0) }",
    "attention_ring": """entry f(x: f16[1, 256, 4, 64]) -> (y) {
        return attention(x[:, :1], x, x)
    }""",
    "attention": "entry f(x: f16[1, 256, 4, 64]) -> (y) { return attention(x, x, x) }",
    "conv_depthwise": CONVOLUTION % (256, 1, 256),
    "conv_halo": CONVOLUTION % (96, 64, 4),
    "conv_narrow": CONVOLUTION % (256, 8, 32),
    "loop": """entry f(x: f32[300, 2, 256]) -> (h, rows) {
        fn step(t, h) { return tanh(linear(weights.g, h, 256) + x[t]), softmax(h) }
        return loop(300, step, [x[0]])
    }""",
    "gemv_tiled": """entry f(x: f16[32, 512]) -> (y) {
        return affine(x, quantize(param(weights.w, [1024, 512]), bits = 4, group = 128))
    }""",
    "gemv": PRODUCT % 1,
    "gemm": PRODUCT % 4096,
}


def arguments(build, folder):
    config = folder / "resnet.json"
    config.write_text('{"depths": [1, 1], "hidden_sizes": [256, 512]}')
    model, arch, *flags = (word.format(resnet=config) for word in build.split())
    return MODELS / f"{model}.ingot", "--target", "cuda", "--arch", arch, *flags


@pytest.mark.parametrize(
    "build", [pytest.param(b, marks=pytest.mark.slow) if b in SLOW else b for b in BUILDS]
)
def test_it_compiles(cuda, tmp_path, build):
    program = cuda.build(*arguments(build, tmp_path))
    images = list(program.folder.rglob("*.cubin"))
    assert len(images) == len(program.plan["kernels"])
    assert all(image.read_bytes().startswith(b"\x7fELF") for image in images)


def test_no_model_is_left_out():
    assert {build.split()[0] for build in BUILDS} == {path.stem for path in MODELS.glob("*.ingot")}


def test_the_families_that_no_model_chose(cuda, tmp_path):
    plans = [cuda.plan(*arguments(build, tmp_path)) for build in BUILDS]
    chosen = {kernel["solutions"][0].split()[0] for plan in plans for kernel in plan["kernels"]}
    families = re.findall(r"&(\w+)_family", (ROOT / "compiler/target/cuda/families.h").read_text())
    assert chosen <= set(families)
    for family in sorted(set(families) - chosen):
        source = next(source for prefix, source in PROBLEMS.items() if family.startswith(prefix))
        flags = ("--arch", "sm_90a", "--dtype", "f16")
        solution, tuning = next(tunings(cuda, source, *flags, words=family))
        kernels = cuda.build(source, *flags, "--tuning", tuning).plan["kernels"]
        assert [solution] in [kernel["solutions"] for kernel in kernels]

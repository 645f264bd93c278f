"""With `batch_invariant=True`, the sampler and the trainer compute the same bits."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from benchmarks.shapes import LLAMA_3_8B, QWEN3_30B_A3B, QWEN3_600M
from pkvjax import LLM, CausalLM, Sampling, generate
from pkvjax.ops.backend import Backend
from pkvjax.ops.matmul import Operands, matmul
from pkvjax.ops.matrix import Matrix
from pkvjax.ops.norm import Norm
from tests.kernels.backends import H100, HOPPER, kernel_backend, needs_kernels, pretend
from tests.marks import exhaustive
from tests.models import tiny
from tests.models.driving import new_cache, teacher_forced
from tests.ops.test_matmul import check, exact

pytestmark = needs_kernels

BF16 = jnp.bfloat16
REFUSED = {"gemma4": "only XLA runs", "gemma4-e": "only XLA runs", "youtu": "latent"}
REFUSED |= {"deepseek-v3": "latent", "glm4-moe": "router .* is float32", "glm4-moe-lite": "latent"}
REFUSED |= dict.fromkeys(tiny.HYBRIDS, "k_dim and a v_dim of 128")
HYBRID = tiny.HYBRID_CONFIG | tiny.KERNELS_HEADS
MIXTURES = ["qwen3-moe-mixed", "gpt-oss", "hybrid-moe"]
FAMILIES = [name for name in tiny.references() if not name.startswith(tuple(REFUSED))]


@pytest.fixture
def kernels(request):
    with kernel_backend(getattr(request, "param", "hopper")):
        yield


def assert_same_bits(found, want):
    assert np.isfinite(np.asarray(want, np.float32)).all()
    assert np.asarray(found).tobytes() == np.asarray(want, np.asarray(found).dtype).tobytes()


def tiny_model(family, **options):
    configs = {name: case["config"] for name, case in tiny.references().items()}
    configs |= {"hybrid": HYBRID, "hybrid-moe": configs["qwen3.5-moe"] | tiny.KERNELS_HEADS}
    config = configs[family]
    return CausalLM.from_config(config, **{"dtype": BF16, "batch_invariant": True} | options)


def with_trained_lora(model):
    model = model.with_lora(4)
    adapters = nnx.state(model, nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda x: x + 0.05 * jnp.cos(jnp.cumsum(x + 1, 0)), adapters))
    return model


@pytest.mark.parametrize(
    "kernels", [HOPPER, pytest.param("interpret", marks=pytest.mark.slow)], indirect=True
)
@pytest.mark.parametrize(
    ("inputs", "outputs", "activation"), [(100, 70, None), (2120, 96, jax.nn.gelu)]
)
def test_a_matmul_is_accurate_and_the_same_in_every_tiling(kernels, inputs, outputs, activation):
    rng = np.random.default_rng(0)
    x, matrix, gain, residual = (
        rng.standard_normal(shape).astype(BF16)
        for shape in ((140, inputs), (outputs, inputs), inputs, (140, outputs))
    )

    def operands(tokens):
        return Operands(x[tokens], Matrix(matrix), gain, None if activation else residual[tokens])

    every, plain = operands(slice(None)), {"norm": Norm(1e-5, 1), "activation": activation}
    multiply = functools.partial(matmul, backend=Backend(batch_invariant=True), **plain)
    ours = multiply(every)
    check(ours, matmul(every, **plain), exact(every, **plain))
    for tokens in (slice(139, 140), slice(5, 75)):
        assert_same_bits(multiply(operands(tokens)), ours[tokens])


def check_scores(model, prompts, samples, logprobs):
    """`score` and `score_samples` give `logprobs`, with and without their gradient."""

    def padded(rows):
        lengths = np.array(list(map(len, rows)), np.int32)
        return np.array([[*row, *[0] * (lengths.max() - len(row))] for row in rows]), lengths

    n = len(samples) // len(prompts)
    starts = [len(prompts[i // n]) - 1 for i in range(len(samples))]
    whole = padded([[*prompts[i // n], *sample] for i, sample in enumerate(samples)])

    def scores(model):
        forked = model.score_samples(*padded(prompts), *padded(samples))
        rows = model.score(*whole)
        return forked.sum() + rows.sum(), (forked, rows)

    def with_gradient(model):
        (_, results), gradient = jax.value_and_grad(scores, has_aux=True)(model)
        return results, gradient

    results, gradient = jax.jit(with_gradient)(model)
    assert all(jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(gradient))
    for forked, rows in jax.device_get([scores(model)[1], results]):
        for i, want in enumerate(logprobs):
            assert_same_bits(forked[i, : len(want)], want)
            assert_same_bits(rows[i, starts[i] :][: len(want)], want)
    return gradient


@pytest.mark.parametrize(
    ("kernels", "family"),
    [
        *(pytest.param("hopper", family, marks=pytest.mark.gpu) for family in FAMILIES),
        exhaustive("interpret", "gemma2"),
        exhaustive("interpret", "gpt-oss"),
    ],
    indirect=["kernels"],
)
def test_generate_and_score_agree_and_are_as_accurate_as_xla(kernels, family, tmp_path):
    folder = tiny.save(tmp_path, family)
    load = functools.partial(CausalLM.from_pretrained, folder)
    model, prompts = load(dtype=BF16, batch_invariant=True), [[5, 9, 2, 77, 31, 8, 60], [4, 41]]
    out = generate(model, [prompts[0], prompts[1] + [0] * 5], [7, 2], max_new_tokens=3)
    samples = out.tokens.tolist()
    check_scores(model, prompts, samples, out.logprobs)
    rows = [prompt + sample for prompt, sample in zip(prompts, samples, strict=True)]
    others = (load(dtype=dtype, implementation="xla") for dtype in (BF16, jnp.float32))
    check(*(teacher_forced(each, rows, (7, 2), 9) for each in (model, *others)))


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["interpret"], indirect=True)
def test_generate_and_score_agree_in_one_layer(kernels, tmp_path):
    """The interpreter is slow, so this is the least that has a prefill and a decode step."""
    weights = {name: x for name, x in tiny.tensors("qwen3").items() if ".layers.1." not in name}
    folder = tiny.save(tmp_path, "qwen3", weights, num_hidden_layers=1, layer_types=None)
    model, prompt = CausalLM.from_pretrained(folder, dtype=BF16, batch_invariant=True), [5, 9, 2]
    out = generate(model, [prompt], [3], max_new_tokens=2)
    scores = model.score([prompt + out.tokens[0].tolist()], [5])
    assert_same_bits(scores[0, 2:4], out.logprobs[0])


def _load(name, request):
    if name == "smollm2":
        folder = request.getfixturevalue("smollm2")
        return CausalLM.from_pretrained(folder, dtype=BF16, batch_invariant=True)
    if name == "lora":
        return with_trained_lora(_load("qwen3-0.6b", request))
    hybrid = tiny.WIDE_HYBRID | {"mtp_num_hidden_layers": 1}
    experts = {"model_type": "qwen3_5_moe_text", "architectures": None, "hidden_size": 2048}
    experts |= {"num_experts": 64, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
    configs = {"qwen3-0.6b": QWEN3_600M, "llama-3-8b": LLAMA_3_8B, "mixture": QWEN3_30B_A3B}
    config = (configs | {"hybrid": hybrid, "hybrid-moe": hybrid | experts})[name]
    config = config | {"num_hidden_layers": 2}
    return CausalLM.from_config(config, dtype=BF16, batch_invariant=True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "name",
    [
        pytest.param("smollm2", marks=pytest.mark.hub),
        "qwen3-0.6b",
        "llama-3-8b",
        "lora",
        "hybrid",
        "mixture",
        "hybrid-moe",
    ],
)
def test_a_sample_has_the_same_bits_however_it_is_run(kernels, name, request):
    model, rng = _load(name, request), np.random.default_rng(0)
    system = rng.integers(100, 9000, 150).tolist()
    prompts = [system + rng.integers(100, 9000, n).tolist() for n in (1, 40, 270, 130, 500)]
    options = {"max_new_tokens": 40, "n": 3, "eos_ids": (), "top_logprobs": 2}
    options["sampling"] = Sampling(temperature=1.0, top_p=0.95)

    def run(llm, *indices):
        results = llm.generate([prompts[i] for i in indices], seed=list(indices), **options)
        return [(r.tokens, np.float32(r.logprobs).tobytes(), r.top_logprobs) for r in results]

    make = functools.partial(LLM, model, max_seq_len=768, num_pages=1024)
    llm, forgetful = make(), make(prefix_caching=False)
    alone = [sample for i in range(5) for sample in run(forgetful, i)]
    assert run(llm, *range(5)) == alone
    uncached = llm.stats.computed_tokens
    assert run(llm, *range(5)) == alone and llm.stats.computed_tokens < uncached
    tight = make(num_pages=52, max_batch_tokens=37)
    assert run(tight, *range(5)) == alone and tight.stats.preemptions > 0
    samples, logprobs, _ = zip(*alone, strict=True)
    check_scores(model, prompts, samples, [np.frombuffer(x, np.float32) for x in logprobs])

    (greedy,) = llm.generate([prompts[2]], max_new_tokens=40, eos_ids=())
    out = jax.jit(lambda m: generate(m, [prompts[2]], [420], max_new_tokens=40)[:2])(model)
    assert out[0][0].tolist() == list(greedy.tokens)
    assert_same_bits(out[1][0], greedy.logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "draft"), [("qwen3-0.6b", "model"), ("mixture", "ngram"), ("hybrid-moe", "mtp")]
)
def test_a_sample_has_the_same_bits_with_drafts(kernels, name, draft, request):
    model, rng = _load(name, request), np.random.default_rng(0)
    prompts = [rng.integers(100, 9000, n).tolist() for n in (1, 40, 130)]
    options = {"max_new_tokens": 70, "eos_ids": (), "top_logprobs": 2, "seed": 0}
    options["sampling"] = [
        Sampling(2.0),
        Sampling(1.0, top_p=0.95, frequency_penalty=0.1),
        Sampling(),
    ]
    make = functools.partial(LLM, model, max_seq_len=256, num_pages=64, max_batch_tokens=256)
    want = make().generate(prompts, **options)
    llm = make(draft=model if draft == "model" else draft, num_draft_tokens=3)
    for _ in range(2):
        for ours, theirs in zip(llm.generate(prompts, **options), want, strict=True):
            assert ours == dataclasses.replace(theirs, num_cached_tokens=ours.num_cached_tokens)
    assert llm.stats.accepted_tokens > 0


def _float_sums(jaxpr):
    """The matmuls and sums of floats that are left to XLA, which chooses their order."""
    for equation in jaxpr.eqns:
        name, outputs = equation.primitive.name, equation.outvars
        if name in ("dot_general", "reduce_sum", "cumsum"):
            if jnp.issubdtype(outputs[0].aval.dtype, jnp.floating):
                yield equation
        elif "kernel" not in name and name not in ("core_map", "mpmd_map", "pallas_call"):
            for inner in jax.extend.core.jaxprs_in_params(equation.params):
                yield from _float_sums(inner)


@pytest.mark.slow
@pytest.mark.parametrize(
    "family",
    ["qwen3", "olmo3", "phi3-longrope", "hybrid", *MIXTURES],
)
def test_no_sum_of_floats_is_left_to_xla(family):
    def job(model):
        sampling, key = Sampling(temperature=1.0, top_p=0.9), jax.random.key(0)
        out = generate(model, [[1, 2]], [2], max_new_tokens=2, sampling=sampling, key=key)
        return model.score_samples([[1, 2]], [2], *out[::2], return_entropy=True)

    with pretend(H100):
        model = tiny_model(family).with_lora(4)
        assert not list(_float_sums(jax.make_jaxpr(job)(model).jaxpr))
    if family == "qwen3":
        assert list(_float_sums(jax.make_jaxpr(job)(tiny_model(family, batch_invariant=False))))


def test_what_cannot_keep_the_promise_says_why(tmp_path):
    def refused(reason):
        return pytest.raises(ValueError, match=f"batch_invariant=True cannot .*{reason}")

    with pretend(None), refused("not an NVIDIA GPU"):
        LLM(tiny.save(tmp_path, "llama3"), batch_invariant=True)
    with pretend(H100):
        for family, reason in REFUSED.items():
            with refused(reason):
                tiny_model(family)
        with refused("multiples of 16 from 64 on, not 96 and 40"):
            narrow = tiny.references()["qwen3-moe"]["config"] | {"moe_intermediate_size": 40}
            CausalLM.from_config(narrow, dtype=BF16, batch_invariant=True)
        with refused("mesh"):
            tiny_model("llama3", mesh=jax.sharding.Mesh(jax.devices("cpu")[:2], "model"))
        with refused("'xla'"):
            tiny_model("llama3", implementation="xla")
        model = tiny_model("llama3")
        assert model.batch_invariant and model.with_lora(2).astype(jnp.float32).batch_invariant
        with refused("the model is float32"):
            model.astype(jnp.float32).score([[1, 2]], [2])
        with refused("the model is float16"):
            LLM(tmp_path, dtype=jnp.float16, batch_invariant=True)
        with refused("the cache is float8"):
            model([1], *new_cache(model, dtype=jnp.float8_e4m3fn).extend([1, 0]))
        with pytest.raises(ValueError, match="already loaded without it"):
            LLM(tiny_model("llama3", batch_invariant=False), batch_invariant=True)
        mlp = model.layers[0].mlp
        mlp.down = nnx.LoRA(80, 2, 96, base_module=mlp.down, rngs=nnx.Rngs(0))
        with pytest.raises(TypeError, match=r"mlp.down .* not batch-invariant"):
            model.score([[1, 2]], [2])

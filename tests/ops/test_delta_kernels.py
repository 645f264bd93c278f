"""The kernels of the delta rule and its convolution, against float64 recurrences."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from pallas_kernels import Sections
from pkvjax import Batch, RowState, StateSpec, causal_conv, gated_delta_rule
from pkvjax.ops.backend import Backend
from pkvjax.ops.conv import convolve
from tests import modes
from tests.kernels.backends import (
    H100,
    HOPPER,
    as_on_a_gpu,
    kernel_backend,
    kernels_in,
    needs_kernels,
    pretend,
)
from tests.ops import recurrences
from tests.ops.recurrences import packed

pytestmark = needs_kernels

DIM = 128
SLOTS = np.array([[4], [0], [5], [2]], np.int32)
INTERPRET = pytest.param("interpret", marks=pytest.mark.slow)
EXHAUSTIVE = pytest.param("interpret", marks=[pytest.mark.slow, pytest.mark.exhaustive])
# Key heads and value heads, and then each step's counts of tokens.
CASES = {
    "interpret": ((1, 2), [(70, 62), (2, 1), (1, 1), (58, 1)]),
    "hopper": (
        (2, 6),
        [
            *[(350, 2, 0, 63), (1, 1, 64, 1), (41, 130, 1, 1), (1, 58, 63, 127)],
            *[(4, 1, 1, 0), (1, 1, 3, 4)],  # as with drafts, at both ends of a chunk
            *[(1, 1, 1, 1)] * 69,
        ],
    ),
}


@pytest.fixture
def backend(request):
    jax.clear_caches()
    with kernel_backend(request.param):
        yield request.param


def on(*backends):
    return pytest.mark.parametrize("backend", backends, indirect=True)


def rows_of(heads, lengths, seed=0):
    """Keys that overlap, as a model's do: random ones of this size would hardly interact."""
    rng, rows = np.random.default_rng(seed), []
    for length in lengths:
        q, k, v, g, beta = recurrences.random_row(rng, length, *heads, DIM, DIM)
        q, k = (x + 3 * np.tile(x[..., :4], DIM // 4) for x in (q, k))
        q, k = (x / np.linalg.norm(x, axis=-1, keepdims=True) for x in (q, k))
        rows.append([*(x.astype(jnp.bfloat16) for x in (q, k, v)), g, beta])
    return rows


def poisoned(spec):
    state = RowState.create(spec, num_slots=6)
    return jax.tree.map(lambda x: jnp.full_like(x, 7 if x.dtype == jnp.int32 else jnp.nan), state)


def state_for(heads, invariant=False):
    sizes = {"num_k_heads": heads[0], "num_v_heads": heads[1], "k_dim": DIM, "v_dim": DIM}
    return poisoned(StateSpec.delta_rule(**sizes, batch_invariant=invariant))


@functools.partial(jax.jit, static_argnames=("implementation", "batch_invariant"))
def rule(arrays, state, batch, implementation="pallas", batch_invariant=False):
    options = {"implementation": implementation, "batch_invariant": batch_invariant}
    return gated_delta_rule(*arrays, state, batch, **options)


def feed(run, rows, steps, state):
    """Each row's outputs over the steps, and the last state. Padding must get zeros."""
    outputs, starts, most = [[] for _ in rows], np.zeros(len(rows), int), max(map(sum, steps)) + 3
    for counts in steps:
        tokens, max_q_len = (len(rows) + 1, 1) if max(counts) == 1 else (most, most)
        sizes = {"num_tokens": tokens, "max_q_len": 4 if 1 < max(counts) <= 4 else max_q_len}
        batch = Batch.create(SLOTS[: len(rows)], starts + counts, counts, **sizes)
        out, state = run(packed(rows, starts, counts, tokens), state, batch)
        *parts, padding = np.split(np.asarray(out, np.float32), np.cumsum(counts))
        assert not padding.any()
        for own, part in zip(outputs, parts, strict=True):
            own.append(part)
        starts += counts
    return list(map(np.concatenate, outputs)), state


def assert_near(found, wanted, axis=-1, roundings=4):
    """Every vector is within a few roundings to bfloat16 of its own length or the usual one."""
    found, wanted = np.asarray(found, np.float64), np.asarray(wanted)
    error, size = (np.linalg.norm(x, axis=axis) for x in (found - wanted, wanted))
    np.testing.assert_array_less(error / (size + size.mean(axis=0)), roundings * 2.0**-8)


def assert_right(rows, outputs):
    for row, out in zip(rows, outputs, strict=True):
        assert_near(out, recurrences.delta_rule(*row, normalize=False))


@on(HOPPER, INTERPRET)
def test_steps_that_end_anywhere_give_the_whole_rows_result(backend):
    heads, steps = CASES[backend]
    rows = rows_of(heads, np.sum(steps, axis=0))
    outputs, state = feed(rule, rows, steps, state_for(heads))
    assert_right(rows, outputs)
    assert all(np.isnan(x[1::2][:2]).all() for x in jax.tree.leaves(state) if x.ndim > 2)


@on(HOPPER)
@pytest.mark.parametrize("invariant", [False, True])
def test_the_kernels_and_xla_go_on_from_each_others_states(backend, invariant):
    (heads, steps), turns = CASES[backend], iter(["pallas", "xla", "xla", "pallas", "xla"] * 15)
    rows = rows_of(heads, np.sum(steps, axis=0))
    assert_right(
        rows, feed(lambda *a: rule(*a, next(turns)), rows, steps, state_for(heads, invariant))[0]
    )


@on(HOPPER)
def test_any_gate_is_safe(backend):
    heads, steps = CASES[backend]
    for gate in (0.0, -30.0, -np.inf, "both"):
        rows = rows_of(heads, np.sum(steps, axis=0))
        for row in rows:  # small gates after large ones are lost in a running sum
            early = np.arange(len(row[3]))[:, None] % 64 < 40
            row[3][:] = np.where(early, -3000, row[3]) if gate == "both" else gate
        assert_right(rows, feed(rule, rows, steps, state_for(heads))[0])


@on(HOPPER, EXHAUSTIVE)
def test_one_key_repeated(backend):
    """The worst case for a chunk's inverse, whose every row is then the same."""
    heads, steps = CASES[backend]
    rows = rows_of(heads, np.sum(steps, axis=0))
    for row in rows:
        row[0][:], row[1][:], row[3][:], row[4][:] = row[1][0], row[1][0], 0, 0.9
    assert_right(rows, feed(rule, rows, steps, state_for(heads))[0])


@on(HOPPER)
def test_more_rows_than_run_at_once_at_a_models_size(backend):
    heads, counts = (16, 32), np.random.default_rng(0).choice([0, 1, 2, 70, 130], 80)
    rows, slots = rows_of(heads, 2 * counts), np.arange(80)[::-1, None]
    state, outputs = RowState.create(state_for(heads).spec, num_slots=80), []
    for starts in (0 * counts, counts):
        batch = Batch.create(slots, starts + counts, counts)
        out, state = rule(packed(rows, starts, counts, counts.sum()), state, batch)
        outputs.append(np.split(np.asarray(out), np.cumsum(counts)[:-1]))
    some = np.flatnonzero(counts)[::6]
    assert_right([rows[i] for i in some], [np.concatenate([x[i] for x in outputs]) for i in some])


def forks(lengths):
    """A batch of prompts that each have two samples, and each row's tokens with its prompt's."""
    q_lens = np.ravel(lengths)
    own = np.split(np.arange(q_lens.sum()), np.cumsum(q_lens)[:-1])
    paths = [np.r_[own[i - i % 3], x] if i % 3 else x for i, x in enumerate(own)]
    batch = Batch.create(
        [[0]] * len(own), list(map(len, paths)), q_lens, num_tokens=q_lens.sum() + 5
    )
    return dataclasses.replace(batch, _num_samples=2), paths


def whole_rows(lengths):
    paths = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    return Batch.create([[0]] * len(paths), lengths, lengths, num_tokens=sum(lengths) + 5), paths


@on(HOPPER, EXHAUSTIVE)
def test_a_batch_invariant_token_has_the_same_bits_however_it_is_fed(backend):
    (heads, steps), run = CASES[backend], functools.partial(rule, batch_invariant=True)
    lengths = np.sum(steps, axis=0)
    rows = rows_of(heads, lengths)
    outputs, _ = feed(run, rows, steps, state_for(heads, invariant=True))
    assert_right(rows, outputs)
    np.testing.assert_equal(feed(run, rows, [lengths], None)[0], outputs)

    batch, (_, path, _) = forks([(100, lengths[0] - 100, 0)])
    out, _ = run(packed(rows[:1], [0], lengths[:1], batch.num_tokens), None, batch)
    np.testing.assert_equal(np.asarray(out, np.float32)[path], outputs[0])


@on(HOPPER, EXHAUSTIVE)
@pytest.mark.parametrize("way", ["rows", "forks"])
def test_gradients(backend, way):
    heads, more = CASES[backend][0], backend == "hopper"
    if way == "rows":
        batch, paths = whole_rows([130, 1] + [64, 300] * more)
    else:
        batch, paths = forks([(70, 60, 3)] + [(128, 70, 1), (5, 200, 9)] * more)
    count = batch.num_tokens - 5
    (row,), probe = rows_of(heads, [count]), rows_of(heads, [count + 5], seed=1)[0][2]

    def ours(arrays):
        return (rule(arrays, None, batch)[0].astype(jnp.float32) * probe).sum()

    def theirs(arrays):
        out = jnp.zeros(arrays[2].shape)
        for path in paths:
            own = recurrences.delta_rule(*(x[path] for x in arrays), xp=jnp, normalize=False)
            out = out.at[path].set(own)
        return (out * probe[:count]).sum()

    found = jax.jit(jax.grad(ours))(packed([row], [0], [count], count + 5))
    with modes.x64():
        wanted = jax.jit(jax.grad(theirs))([np.asarray(x, np.float64) for x in row])
    for gradient, right in zip(found, wanted, strict=True):
        assert not gradient[count:].any()
        assert_near(gradient[:count], right, axis=-1 if right.ndim == 3 else 0)


@on(HOPPER)
@pytest.mark.parametrize("count", [1, 70])
@pytest.mark.parametrize("slot", [-1, 6, 2**31 - 1, -(2**31)])
def test_bad_traced_values_harm_no_other_row(backend, count, slot):
    """The rows have a bad slot, a bad length, a start that is out of turn, and nothing wrong."""
    heads, counts = CASES[backend][0], [count] * 4
    rows = rows_of(heads, [127 + count] * 4)
    _, before = feed(rule, rows, [(127,) * 4], state_for(heads))
    batch = Batch.create(SLOTS, [127 + count] * 4, counts, max_q_len=count)
    kv_lens = jnp.array([127 + count, slot if slot < 0 else 0, 63 + count, 127 + count])
    tables = jnp.asarray(SLOTS).at[0].set(slot)
    batch = dataclasses.replace(batch, block_tables=tables, kv_lens=kv_lens)
    out, after = rule(packed(rows, [127] * 4, counts, 4 * count), before, batch)
    out = np.asarray(out, np.float32).reshape(4, count, *out.shape[1:])
    assert np.isnan(out[::2]).all() and not out[1].any()
    assert_near(out[3], recurrences.delta_rule(*rows[3], normalize=False)[127:])
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        np.testing.assert_equal(*(np.asarray(x, np.float32)[[0, 1, 3, 4]] for x in (old, new)))

    x, weight = (rows[3][2][:n].reshape(n, -1) for n in (count, 4))
    state = poisoned(StateSpec.conv(channels=x.shape[1], width=4))
    batch = dataclasses.replace(batch, kv_lens=kv_lens.at[3].set(count))
    out, _ = jax.jit(causal_conv)(np.tile(x, (4, 1)), weight, state, batch)
    assert_near(out[-count:], recurrences.conv(x, np.float64(weight)), roundings=1)


@on(HOPPER, EXHAUSTIVE)
def test_the_convolution_with_its_activation_and_norms(backend):
    (groups, _), steps = CASES[backend]
    rng, sections = np.random.default_rng(0), Sections((DIM, DIM, 3 * DIM), 8 * DIM, unit=2)
    weight = rng.standard_normal((4, groups * 5 * DIM)).astype(jnp.bfloat16)
    lengths = np.sum(steps, axis=0)
    rows = [[rng.standard_normal((n, groups * 8 * DIM)).astype(jnp.bfloat16)] for n in lengths]

    @jax.jit
    def run(arrays, state, batch):
        options = Backend(batch_invariant=True), sections, jax.nn.silu
        parts, state = convolve(*arrays, weight, state, batch, *options)
        out = jnp.concatenate([x.reshape(len(x), groups, -1) for x in parts], axis=2)
        return jnp.where(jnp.arange(len(out))[:, None, None] < batch.q_lens.sum(), out, 0), state

    outputs, _ = feed(run, rows, steps, poisoned(StateSpec.conv(channels=weight.shape[1], width=4)))
    for (x,), out in zip(rows, outputs, strict=True):
        taken = x.reshape(len(x), groups, -1)[:, :, : 5 * DIM].reshape(len(x), -1)
        wanted = recurrences.conv(taken, np.float64(weight)).reshape(len(x), groups, 5, DIM)
        wanted /= 1 + np.exp(-wanted)
        wanted[:, :, :2] /= np.linalg.norm(wanted[:, :, :2], axis=-1, keepdims=True)
        assert_near(out.reshape(wanted.shape), wanted, roundings=1)

    batch, (_, path, _) = forks([(2, lengths[0] - 2, 0)])
    out, _ = run(packed(rows[:1], [0], lengths[:1], batch.num_tokens), None, batch)
    np.testing.assert_equal(np.asarray(out, np.float32)[path], outputs[0])


def test_each_kind_of_call_lowers_to_its_kernels():
    (row,), state = rows_of((1, 2), [20]), state_for((1, 2))
    decode, few, mixed = (
        Batch.create([[0], [1]], [1, 1], [1, 1], num_tokens=20, max_q_len=n) for n in (1, 4, 20)
    )

    def step(state, batch):
        return gated_delta_rule(*row, state, batch)

    def loss(arrays):
        return gated_delta_rule(*arrays, None, mixed)[0].astype(jnp.float32).sum()

    with modes.x64():
        assert [kernels_in(step, state, batch) for batch in (decode, few, mixed)] == [1, 2, 3]
        assert kernels_in(jax.grad(loss), row) == 4
        x = row[2].reshape(20, -1)
        assert kernels_in(lambda: causal_conv(x, x[:2], None, mixed)) == 1


@pytest.mark.slow
def test_a_gradient_through_a_state_is_xlas():
    (row,), state = rows_of((1, 1), [3]), state_for((1, 1))

    def gradient(implementation):
        def loss(v):
            arrays, batch = [*row[:2], v, *row[3:]], Batch.create([[0]], [3], [3])
            return rule(arrays, state, batch, implementation)[0].astype(jnp.float32).sum()

        return np.asarray(jax.jit(jax.grad(loss))(row[2]), np.float32)

    with pretend(H100), as_on_a_gpu():
        with pytest.raises(ValueError, match=r"'pallas' cannot run.*whose state is None"):
            gradient("pallas")
        with pytest.warns(UserWarning, match="slower XLA.*whose state is None"):
            found = gradient(None)
        assert found.any() and (found == gradient("xla")).all()


def test_what_the_kernels_do_not_take_is_refused_or_warned_of():
    (row,), batch = rows_of((1, 1), [2]), Batch.create([[0]], [2], [2])
    narrow, wide = [x[..., :64] for x in row], [x.astype(np.float32) for x in row]
    with pretend(H100), as_on_a_gpu():
        for arrays, state, options, message in [
            (narrow, None, {"implementation": "pallas"}, "'pallas' cannot run.* not 64 and 64"),
            (wide, None, {"batch_invariant": True}, "cannot be promised.*q is float32"),
            (row, None, {"batch_invariant": True, "implementation": "xla"}, "is 'xla'"),
            (row, state_for((1, 1)), {"batch_invariant": True}, "delta_values.*sizes and options"),
            (row, None, {"implementation": "triton"}, "implementation must be"),
        ]:
            with pytest.raises(ValueError, match=message):
                gated_delta_rule(*arrays, state, batch, **options)
        with pytest.raises(ValueError, match=r"cannot be promised.*convolution of 9 taps"):
            convolve(row[0][:, 0], row[0][[0] * 9, 0], None, batch, Backend(batch_invariant=True))
        with pytest.warns(UserWarning, match="gated_delta_rule is using its slower XLA.*8 and 8"):
            jax.eval_shape(lambda: gated_delta_rule(*(x[..., :8] for x in row), None, batch))

"""The batches that the attention benchmark times."""

import dataclasses
import functools
import math
from typing import Any

import numpy as np

_BEYOND_L2 = 256 << 20


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    # Each row's leading keys that it shares with the row before, in whole pages. None by default.
    shared_lens: tuple[int, ...] = ()
    group: int = 4
    kv_heads: int = 8
    head_dim: int = 128
    latent_dim: int | None = None  # of a latent pool, which has one KV head
    page_size: int = 16
    table_slack: int = 1  # how many times wider than the longest row the table is
    bounded: bool = True  # whether the call is told max_q_len
    window: int | None = None
    alibi: bool = False
    soft_cap: float | None = None
    log_bias: bool = False  # as a `score_fn`
    tree: bool = False  # each row's new tokens are a binary tree
    documents: int | None = None  # the length of those that are packed into each row
    fp8: bool = False
    portable: bool = False  # force the kernel for GPUs without wgmma
    backward: bool = False  # also take the gradient with respect to q and the pool
    layers: int = 32  # the calls that are timed together

    @property
    def is_decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def q_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def q_shape(self) -> tuple[int, ...]:
        return sum(self.q_lens), self.q_heads, self.head_dim

    @property
    def pool_shape(self) -> tuple[int, ...]:
        heads = () if self.latent_dim else (2, self.kv_heads)
        return int(self.table.max()) + 1, *heads, self.page_size, self.head_dim

    @property
    def value_dim(self) -> int:
        return self.latent_dim or self.head_dim

    @property
    def scale(self) -> float:
        return self.head_dim**-0.5

    @property
    def alibi_slopes(self) -> np.ndarray | None:
        return 2 ** (-8 * np.arange(1, self.q_heads + 1) / self.q_heads) if self.alibi else None

    def mask(self, rows: Any = np.s_[:], counts: Any = None) -> dict[str, np.ndarray]:
        """`parents` or `key_range`, for all tokens or for the last `counts` of some rows."""
        q_lens, kv_lens = np.array(self.q_lens)[rows], np.array(self.kv_lens)[rows]
        counts = q_lens if counts is None else counts
        from_end = np.concatenate([np.arange(-count, 0) for count in counts])
        if self.tree:
            return {"parents": np.int32((q_lens.repeat(counts) + from_end - 1) // 2)}
        if self.documents:
            p = kv_lens.repeat(counts) + from_end
            return {"key_range": np.int32([p - p % self.documents, p + 1])}
        return {}

    @property
    def page_counts(self) -> np.ndarray:
        return -(-np.array(self.kv_lens) // self.page_size)

    @functools.cached_property
    def table(self) -> np.ndarray:
        """The page table, `[rows, width]`, over a pool whose pages are shuffled and all in use."""
        shared_pages = self._shared_lens // self.page_size
        columns = np.arange(-(-self.page_counts.max() * self.table_slack // 16) * 16)
        own = (shared_pages[:, None] <= columns) & (columns < self.page_counts[:, None])
        table = np.zeros(own.shape, np.int32)
        table[own] = np.random.default_rng(0).permutation(own.sum())
        for row, count in enumerate(shared_pages):
            table[row, :count] = table[row - 1, :count]
        return table

    @property
    def num_pools(self) -> int:
        """How many pools the layers take in turn, so that none finds its keys in L2.

        Only a case of a few hundred keys is too small for that, even with a pool for each layer.
        """
        return min(max(-(-_BEYOND_L2 // self.kv_bytes), 2), self.layers)

    def for_each_layer(self, pools: list[Any]) -> list[Any]:
        """The pools in rotation. The last layer, whose result is checked, has the first."""
        return [pools[i % len(pools)] for i in reversed(range(self.layers))]

    @property
    def kv_bytes(self) -> int:
        """Of the keys and values that some query sees, with a shared one counted once."""
        kv_lens = np.array(self.kv_lens)
        before_window = kv_lens - self.q_lens + 1 - self.window if self.window else 0
        keys = int((kv_lens - np.maximum(self._shared_lens, before_window)).sum())
        return keys * math.prod(self.pool_shape[1:-2]) * self.head_dim * (1 if self.fp8 else 2)

    @property
    def q_bytes(self) -> int:
        return 2 * sum(self.q_lens) * self.q_heads * self.head_dim

    @property
    def bytes(self) -> int:
        """The least that a call moves. A backward pass moves twice as much as a forward pass."""
        out_bytes = self.q_bytes // self.head_dim * self.value_dim
        return (self.kv_bytes + self.q_bytes + out_bytes) * (3 if self.backward else 1)

    @property
    def operations(self) -> int:
        """Of two matmuls for each query and key that it sees, and five more for the gradient."""
        pairs = sum(
            int((np.arange(k - q, k) % (self.documents or k) + 1).clip(max=self.window or k).sum())
            for q, k in zip(self.q_lens, self.kv_lens, strict=True)
        )
        return self.q_heads * (self.head_dim + self.value_dim) * pairs * (7 if self.backward else 2)

    @property
    def _shared_lens(self) -> np.ndarray:
        return np.array(self.shared_lens or [0] * len(self.kv_lens))


def logarithmic_bias(xp: Any, score: Any, head: Any, q_position: Any, k_position: Any) -> Any:
    """`xp` is the array library."""
    return score - 0.01 * (head + 1) * xp.log1p(abs(q_position - k_position))


def uniform(name: str, rows: int, q_len: int, kv_len: int, **options: Any) -> Case:
    return Case(name, (q_len,) * rows, (kv_len,) * rows, **options)


def forked(name: str, prompts: int, samples: int, shared: int, own: int, **options: Any) -> Case:
    """A decode step of `samples` rows for each prompt, which have `own` keys after its `shared`."""
    shared_lens = (0, *[shared] * (samples - 1)) * prompts
    return uniform(name, prompts * samples, 1, shared + own, shared_lens=shared_lens, **options)


def beside_prefill(case: Case, q_len: int, kv_len: int) -> Case:
    """The case with one more row, which shares nothing and brings `q_len` tokens."""
    return dataclasses.replace(
        case,
        name=f"{case.name} prefill={q_len}",
        q_lens=(*case.q_lens, q_len),
        kv_lens=(*case.kv_lens, kv_len),
        shared_lens=(*case.shared_lens, 0),
    )


def by_name(*cases: Case) -> dict[str, Case]:
    return {case.name: case for case in cases}


_SKEWED = (32768, 16384, 8192, 8192, *(256 + 61 * i for i in range(60)))
_PROMPTS = tuple(32 + 65 * i for i in range(32))

MAIN = by_name(
    uniform("decode-64x4k", 64, 1, 4096),
    uniform("decode-256x1k", 256, 1, 1024),
    uniform("decode-8x4k", 8, 1, 4096),
    uniform("decode-1x32k", 1, 1, 32768),
    Case("decode-skewed", (1,) * 64, _SKEWED),
    uniform("prefill-4x4k", 4, 4096, 4096),
    uniform("prefix-8x512-of-4k", 8, 512, 4096),
    uniform("prefix-16x128-of-8k", 16, 128, 8192),
    Case("merged-32-prompts", _PROMPTS, _PROMPTS),
    Case("mixed-2x1k+126", (1024,) * 2 + (1,) * 126, (3072,) * 2 + (2048,) * 126),
)

SHARED = by_name(
    forked("groups-16x16-4k+256", 16, 16, 4096, 256),
    forked("groups-32x8-1k+512", 32, 8, 1024, 512),
    forked("system-256-8k+128", 1, 256, 8192, 128),
    forked("beams-8x8-4k+32", 8, 8, 4096, 32),
)

# A call takes milliseconds, so a few layers are enough to hide the schedule and the dispatch.
TRAINING = by_name(uniform("train-4x4k", 4, 4096, 4096, backward=True, layers=4))

_DEEPSEEK = {"kv_heads": 1, "head_dim": 576, "latent_dim": 512, "page_size": 64}
LATENT = by_name(
    uniform("mla16-128x4k", 128, 1, 4096, group=16, **_DEEPSEEK),
    uniform("mla128-128x4k", 128, 1, 4096, group=128, **_DEEPSEEK),
    uniform("mla128-64x2x4k", 64, 2, 4096, group=128, **_DEEPSEEK),
    uniform("mla16-1x32k", 1, 1, 32768, group=16, **_DEEPSEEK),
)


def _vary(case: Case, **changes: int) -> Case:
    note = " ".join(f"{key}={value}" for key, value in changes.items())
    return dataclasses.replace(case, name=f"{case.name} {note}", **changes)


def _sweep() -> list[Case]:
    decode, prefill = uniform("decode-32x2k", 32, 1, 2048), uniform("prefill-4x2k", 4, 2048, 2048)
    odd = tuple(131 + 97 * i for i in range(37))
    changes = [
        *({"head_dim": dim} for dim in (64, 256)),
        *({"group": group} for group in (1, 3, 7, 8)),
        {"page_size": 64},
        {"table_slack": 10},
        {"bounded": False},
    ]
    sizes = [
        (1, 128), (1, 2048), (1, 131072), (4, 512), (17, 8191), (64, 128), (512, 128), (512, 1024),
    ]  # fmt: skip
    return [
        *(_vary(case, **change) for case in (decode, prefill) for change in changes),
        *(uniform(f"decode-{rows}x{length}", rows, 1, length) for rows, length in sizes),
        *(uniform(f"verify-32x{tokens}-of-2k", 32, tokens, 2048) for tokens in (2, 5, 8)),
        _vary(uniform("verify-4x8-of-16k", 4, 8, 16384), group=8),
        _vary(uniform("decode-1x32k", 1, 1, 32768), bounded=False),
        Case("decode-37-odd", (1,) * 37, odd),
        Case("prefix-37-odd", tuple(1 + n % 127 for n in odd), odd),
        uniform("prefill-1x128", 1, 128, 128),
        uniform("prefill-1x1000", 1, 1000, 1000),
        uniform("prefill-64x128", 64, 128, 128),
        uniform("prefill-1x16k", 1, 16384, 16384),
        uniform("prefix-1x128-of-128k", 1, 128, 131072),
    ]


SWEEP = by_name(*_sweep())

# These are compared with our own plain cases, not with a peer.
OPTIONS = by_name(
    uniform("decode-16x1k", 16, 1, 1024),
    _vary(uniform("decode-16x32k", 16, 1, 32768), window=1024),
    *(_vary(MAIN[name], fp8=True) for name in ("decode-64x4k", "decode-256x1k")),
    *(_vary(MAIN[name], kv_heads=4, head_dim=512) for name in ("decode-64x4k", "prefill-4x4k")),
    *(_vary(MAIN[name], portable=True) for name in ("decode-64x4k", "prefill-4x4k")),
)
_PREFILL = MAIN["prefill-4x4k"]
_CHAINS = uniform("verify-32x16-of-2k", 32, 16, 2048), uniform("verify-4x64-of-8k", 4, 64, 8192)
MASKS_AND_SCORES = by_name(
    *(case for chain in _CHAINS for case in (chain, _vary(chain, tree=True))),
    _vary(_PREFILL, soft_cap=50),
    _vary(_PREFILL, alibi=True),
    _vary(_PREFILL, log_bias=True),
    uniform("prefill-16x1k", 16, 1024, 1024),
    _vary(uniform("prefill-1x16k", 1, 16384, 16384), documents=1024),
)
_GROUPS = SHARED["groups-16x16-4k+256"]
SHARED_OPTIONS = by_name(
    beside_prefill(_GROUPS, 512, 2048),
    _vary(_GROUPS, alibi=True),
    _vary(_GROUPS, window=4200),  # longer than the prefix, but it hides the prefix's start
    _vary(_GROUPS, window=8192, table_slack=4),  # longer than the rows, and shorter than the table
    _vary(_GROUPS, fp8=True),
)

_TINY = {"kv_heads": 2, "head_dim": 64, "layers": 2}
SMALL = by_name(
    Case("small", (5, 1), (40, 70), **_TINY),
    forked("small-shared", 2, 3, 32, 5, **_TINY),
    uniform("small-train", 2, 32, 32, backward=True, **_TINY),
)

GROUPS = {
    "main": MAIN,
    "shared": SHARED,
    "training": TRAINING,
    "latent": LATENT,
    "options": OPTIONS,
    "shared-options": SHARED_OPTIONS,
    "masks-and-scores": MASKS_AND_SCORES,
    "sweep": SWEEP,
}

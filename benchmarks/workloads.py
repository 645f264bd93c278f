"""The batches that the attention benchmark times."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    q_lens: tuple[int, ...]
    kv_lens: tuple[int, ...]
    group: int = 4
    kv_heads: int = 8
    head_dim: int = 128
    page_size: int = 16
    table_slack: int = 1  # how many times wider than the longest row the table is
    bounded: bool = True  # whether the call is told max_q_len
    window: int | None = None
    fp8: bool = False
    portable: bool = False  # force the kernel for GPUs without wgmma

    @property
    def is_decode(self) -> bool:
        return max(self.q_lens) == 1

    @property
    def kv_bytes(self) -> int:
        seen = sum(min(n, self.window or n) for n in self.kv_lens)
        return seen * 2 * self.kv_heads * self.head_dim * (1 if self.fp8 else 2)

    @property
    def bytes(self) -> int:
        return self.kv_bytes + sum(self.q_lens) * 4 * self.kv_heads * self.group * self.head_dim

    @property
    def operations(self) -> int:
        pairs = sum(
            q * self.window if self.window else q * (k - q) + q * (q + 1) // 2
            for q, k in zip(self.q_lens, self.kv_lens, strict=True)
        )
        return 4 * self.kv_heads * self.group * self.head_dim * pairs


def uniform(name: str, rows: int, q_len: int, kv_len: int) -> Case:
    return Case(name, (q_len,) * rows, (kv_len,) * rows)


_SKEWED = (32768, 16384, 8192, 8192, *(256 + 61 * i for i in range(60)))
_PROMPTS = tuple(32 + 65 * i for i in range(32))

MAIN = {
    case.name: case
    for case in (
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
}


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


SWEEP = {case.name: case for case in _sweep()}

# What is compared with our own plain case, not with a peer.
OPTIONS = {
    case.name: case
    for case in (
        uniform("decode-16x1k", 16, 1, 1024),
        _vary(uniform("decode-16x32k", 16, 1, 32768), window=1024),
        *(_vary(MAIN[name], fp8=True) for name in ("decode-64x4k", "decode-256x1k")),
        *(_vary(MAIN[name], portable=True) for name in ("decode-64x4k", "prefill-4x4k")),
    )
}

SMALL = {"small": Case("small", (5, 1), (40, 70), kv_heads=2, head_dim=64)}

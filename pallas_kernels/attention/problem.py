"""The static description of one attention call, and the arrays that go with it."""

import dataclasses
from typing import NamedTuple

import numpy as np

from pallas_kernels.common.types import Ref


@dataclasses.dataclass(frozen=True)
class Problem:
    """Shapes and score options. Whatever is here is compiled in."""

    rows: int
    tokens: int
    kv_heads: int
    group: int  # query heads to a KV head
    head_dim: int
    pages: int
    page_size: int
    width: int  # of the page table
    max_q_len: int
    dtype: np.dtype
    fp8: bool
    scale: float | None  # None if it comes as an array
    window: int | None
    soft_cap: float | None
    alibi: bool

    @property
    def q_heads(self) -> int:
        return self.kv_heads * self.group

    @property
    def max_queries(self) -> int:
        """The most queries that one row can bring to one KV head."""
        return self.max_q_len * self.group


class Schedule(NamedTuple):
    """Worker `w` starts at line `w` of `items`, and the last line is always empty."""

    items: Ref  # [lines, fields of an Item]
    combines: Ref  # [lines, fields of a Combine]
    counts: Ref  # [2]: the lines of `combines` in use, and the tokens that are not padding


class Inputs(NamedTuple):
    """What a kernel reads, as arrays outside it and as references inside."""

    q: Ref  # [tokens * q_heads, head_dim]
    pool: Ref  # [pages * 2 * kv_heads, page_size, head_dim]
    block_tables: Ref  # [rows * width]
    # The combine kernel reads `combines` and `counts` before it waits for the attention
    # kernel. As inputs of the attention kernel, which does not use them, they are complete by then.
    schedule: Schedule
    scale: Ref | None  # [kv_heads], the softmax scale times K's fp8 scale
    v_scale: Ref | None  # [kv_heads]
    alibi_slopes: Ref | None  # [q_heads]
    sinks: Ref | None  # [q_heads]


class Outputs(NamedTuple):
    """What a kernel writes. A split tile leaves partial results for the combine kernel."""

    out: Ref  # [tokens * q_heads, head_dim]
    lse: Ref | None  # [tokens * q_heads]
    partial_out: Ref  # [queries in the workspace, head_dim]
    partial_lse: Ref  # [queries in the workspace], base 2

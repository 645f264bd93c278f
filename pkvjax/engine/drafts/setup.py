"""The parts of an engine that follow from its drafter."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import Mesh
from jax.typing import DTypeLike

from pkvjax.cache import capacity
from pkvjax.cache.layout import Layout
from pkvjax.decoding.model import FlatModel
from pkvjax.engine.buckets import Buckets
from pkvjax.engine.cost import Cost
from pkvjax.engine.drafts.briefing import EARLIER_TOKENS, Briefing, EarlierSamples
from pkvjax.engine.drafts.drafter import Drafter
from pkvjax.engine.drafts.ledger import USUAL_DRAFTS, Terms
from pkvjax.engine.drafts.loading import Draft
from pkvjax.engine.drafts.lookup import Lookup
from pkvjax.engine.drafts.networks import MTP, SmallerModel
from pkvjax.engine.runner import Drafting
from pkvjax.models.causal_lm import CausalLM
from pkvjax.models.mtp import MTPHead, narrow_head

_CATCH_UP_STEPS = 4  # of the smallest size, which a smaller model takes as one


class Setup(NamedTuple):
    """One `LLM`'s drafter, with a copy on each replica's device."""

    drafters: dict[jax.Device, Drafter]
    terms: Terms

    @classmethod
    def of(
        cls,
        draft: Draft,
        model: CausalLM,
        buckets: Buckets,
        cost: Cost,
        cost_of: Callable[..., Cost],
        num_draft_tokens: int | None,
        devices: list[jax.Device],
    ) -> "Setup":
        """`cost` is the model's, and `cost_of` takes another network's spec, shards and router."""
        drafter: Drafter = Lookup()
        terms = Terms(cost, None, isinstance(draft, CausalLM), num_draft_tokens, buckets.tokens[-1])
        if isinstance(draft, CausalLM):
            at_once = min(_CATCH_UP_STEPS * buckets.tokens[0], buckets.tokens[-1])
            drafter = SmallerModel(FlatModel.of(draft), model.vocab_size, at_once)
            own = cost_of(draft.spec, _shards(drafter), draft._architecture.router)
            terms = terms._replace(drafter=own)
        elif isinstance(draft, MTPHead):
            narrow = narrow_head(model)
            drafter = MTP(FlatModel.of(draft), narrow, num_draft_tokens or USUAL_DRAFTS)
            shards = _shards((draft, narrow or model.vocabulary.output_matrix()))
            terms = terms._replace(
                drafter=cost_of(drafter.spec, shards, model._architecture.router)
            )
        # A copy of its own, since a trainer may donate the arrays of a model that it was given.
        place = functools.partial(jax.device_put, drafter, may_alias=False)
        return cls({x: place(None if model.mesh else x) for x in devices}, terms)

    @property
    def drafter(self) -> Drafter:
        return next(iter(self.drafters.values()))

    def history_width(self, max_seq_len: int) -> int:
        return max_seq_len + EARLIER_TOKENS * isinstance(self.drafter, Lookup)

    def bytes_for(
        self, max_seq_len: int, page_size: int, dtype: DTypeLike, mesh: Mesh | None
    ) -> tuple[int, int]:
        """What it needs for each token of the first table's pages, and for each row."""
        history = 4 * self.history_width(max_seq_len)
        if (spec := self.drafter.spec) is None:
            return 0, history
        (token,) = capacity.token_bytes(layout := Layout.of(spec), page_size, dtype, mesh)
        return token, history + capacity.state_bytes(layout, dtype, mesh)

    def for_runner(self, device: jax.Device, **pool: Any) -> Drafting:
        drafter, width = self.drafters[device], self.history_width(pool["max_seq_len"])
        new_notes = jax.default_device(device)(functools.partial(drafter.new_notes, **pool))
        return Drafting(drafter, new_notes, self.terms.most(1), width)

    def for_schedulers(self) -> dict[str, Any]:
        drafter, spec = self.drafter, self.drafter.spec
        earlier = EarlierSamples() if isinstance(drafter, Lookup) else None
        shares = isinstance(drafter, SmallerModel) and not (spec and spec.recurrent_layers)
        brief = functools.partial(Briefing, earlier=earlier, shares_pages=shares)
        return {"terms": self.terms, "brief": brief}


def _shards(tree: Any) -> list[jax.ShapeDtypeStruct]:
    arrays = map(jnp.asarray, jax.tree.leaves(tree))
    return [jax.ShapeDtypeStruct(x.sharding.shard_shape(x.shape), x.dtype) for x in arrays]

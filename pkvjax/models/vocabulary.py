"""The two ends of a model: from token ids to hidden states, and from those to logits."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Float, Int

from pkvjax.hub.checkpoint import EMBEDDING, HEAD
from pkvjax.models.families import Architecture
from pkvjax.models.layers import RMSNorm, parameter
from pkvjax.models.matmul import Operands, matmul
from pkvjax.models.weights import Weight

# Scoring holds the logits of this many tokens at a time, going forwards and backwards.
_SCORED_AT_ONCE = 512


class Vocabulary(nnx.Module):
    """The embedding, the final norm, and the output matrix unless the embedding serves as it."""

    def __init__(self, architecture: Architecture) -> None:
        size, hidden = architecture.vocab_size, architecture.hidden_size
        self.gain = hidden**0.5 if architecture.family.scaled_embedding else 1.0
        self.logit_cap = architecture.logit_cap
        self.embedding = parameter(Weight((EMBEDDING,), (size,), hidden))
        self.head = None if architecture.tied else parameter(Weight((HEAD,), (size,), hidden))
        self.norm = RMSNorm("model.norm", hidden, architecture.norm)

    @jax.jit
    def embed(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        # Padding may hold any id, and must stay finite.
        return jnp.take(self.embedding[...], tokens, axis=0, mode="clip") * self.gain

    @jax.jit
    def logits_at(
        self, x: Float[Array, "tokens hidden"], last: Int[Array, " rows"]
    ) -> Float[Array, "rows vocab"]:
        """The logits after the tokens `last`, and zeros for an index past the end."""
        padded = x if len(x) else jnp.zeros((1, x.shape[1]), x.dtype)
        return self._logits(jnp.take(padded, last, axis=0, mode="fill", fill_value=0))

    def logprobs(
        self, x: Float[Array, "tokens hidden"], targets: Int[Array, " tokens"]
    ) -> Float[Array, " tokens"]:
        """The log-probability that each hidden state gives its target."""

        @jax.checkpoint
        def one(state_and_target: tuple[Array, Array]) -> Array:
            state, target = state_and_target
            logits = self._logits(state)
            return jnp.take(logits, target, mode="clip") - jax.nn.logsumexp(logits)

        return jax.lax.map(one, (x, targets), batch_size=min(len(x), _SCORED_AT_ONCE))

    def _logits(self, x: Float[Array, "*tokens hidden"]) -> Float[Array, "*tokens vocab"]:
        matrix = self.embedding if self.head is None else self.head
        operands = Operands(x, matrix[...], self.norm.weight[...])
        logits = matmul(operands, norm=self.norm.settings, dtype=jnp.float32)
        cap = self.logit_cap
        return logits if cap is None else cap * jnp.tanh(logits / cap)

"""The two ends of a model: from token ids to hidden states, and from those to logits."""

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from pkvjax.hub.checkpoint import EMBEDDING, HEAD
from pkvjax.layers.layer_inputs import LayerEmbedding
from pkvjax.layers.linear import Adapted, RMSNorm, matrix_of, parameter
from pkvjax.layers.weights import Weight, originals
from pkvjax.ops.logprobs import Head, Logits, Scores, score_targets
from pkvjax.ops.matmul import Operands, matmul
from pkvjax.ops.matrix import Matrix, take_rows
from pkvjax.ops.norm import Norm, rms_norm


class EmbeddingAndHead(nnx.Module):
    """The embedding, the final norm, and the output matrix unless the embedding serves as it."""

    def __init__(
        self,
        shape: tuple[int, int],
        norm: Norm,
        settings: Head,
        *,
        gain: float,
        tied: bool,
        per_layer: LayerEmbedding | None,
    ) -> None:
        size, hidden = shape
        self.settings, self.gain = settings, gain
        self.embedding = parameter(Weight((EMBEDDING,), (size,), hidden))
        self.head = nnx.data(None if tied else parameter(Weight((HEAD,), (size,), hidden)))
        self.on_embedding, self.on_head = Adapted(), Adapted()
        self.norm = RMSNorm("model.norm", hidden, norm)
        self.per_layer = per_layer

    @jax.jit
    def embed(self, tokens: Int[Array, " tokens"]) -> Float[Array, "tokens hidden"]:
        """An id outside the vocabulary gets NaN, which its keys pass to the rest of its row."""
        rows = take_rows(matrix_of(self.embedding).dense(), tokens)
        for update in self.on_embedding.updates():
            a, b = (factor.astype(rows.dtype) for factor in update.factors)
            ranks = update.masked(take_rows(b, tokens))
            rows = matmul(Operands(ranks, Matrix(a.T), residual=rows), self.settings.backend)
        rows = self.settings.backend.elementwise(lambda rows: rows * self.gain, rows)
        return jnp.where(self.has(tokens)[:, None], rows, jnp.nan)

    def has(self, ids: Int[Array, "*tokens"]) -> Bool[Array, "*tokens"]:
        return (ids >= 0) & (ids < self.embedding.shape[0])

    @jax.jit
    def logits(self, x: Float[Array, "*tokens hidden"]) -> Logits:
        return self.settings.logits(self._terms(x, self.norm.weight[...]), self.norm.settings)

    def logits_of_normed(self, x: Float[Array, "tokens hidden"]) -> Logits:
        return self.settings.logits(self._terms(x))

    @jax.jit
    def logits_at(
        self, x: Float[Array, "tokens hidden"], last: Int[Array, " rows"]
    ) -> Float[Array, "rows vocab"]:
        """The logits after the tokens `last`, and zeros for an index past the end."""
        padded = x if len(x) else jnp.zeros((1, x.shape[1]), x.dtype)
        if (by_token := self.on_head.by_token) is not None:
            self = jax.tree.map(lambda array: array, self)
            choices = jnp.take(by_token.choices, last, mode="clip")
            self.on_head.by_token = nnx.data(by_token._replace(choices=choices))
        return self.logits(jnp.take(padded, last, axis=0, mode="fill", fill_value=0))

    def score(
        self,
        x: Float[Array, "tokens hidden"],
        targets: Int[Array, " tokens"],
        temperature: Float[Array, ""],
        with_entropy: bool,
    ) -> Scores:
        """What `logits` and a log-softmax would give, in much less memory."""
        x = rms_norm(x, self.norm.weight[...], self.norm.settings, self.settings.backend)
        operands = self._terms(x), targets, temperature
        return score_targets(self.settings, *operands, with_entropy=with_entropy)

    def output_matrix(self) -> nnx.Variable:
        """A tied head stays the base model's embedding when an adapter replaces that."""
        if self.head is not None:
            return self.head
        return originals(self).get("embedding", self.embedding)

    def _terms(self, x: Array, gain: Array | None = None) -> list[Operands]:
        """The matmuls whose sum is the logits: the head's, and that of any LoRA."""
        own = Operands(x, matrix_of(self.output_matrix()), gain)
        options = {"norm": self.norm.settings, "dtype": own.matrix.dtype}
        updates = self.on_head.updates()
        return [own, *(each.term(own, self.settings.backend, **options) for each in updates)]

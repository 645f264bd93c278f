"""A model of several layers, which follows whatever its spec says of them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from pkvjax import CacheSpec, paged_attention
from tests.decoding.toy import DIM, VOCAB

STACKED = CacheSpec(3, 1, 1, DIM, stacked=True)
# A full layer, a latent one and a plain one with windows, and one that borrows.
HYBRID = CacheSpec(
    4,
    1,
    1,
    DIM,
    windows=[None, 3, 6, 2],
    latent_dim=[None, DIM // 2, None, None],
    borrows=[None, None, None, 2],
)
SLIDING = CacheSpec(2, 1, 1, DIM, windows=[5, 5], stacked=True)


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class DeepToy:
    by_token: jax.Array
    by_position: jax.Array
    layers: jax.Array
    spec: CacheSpec = dataclasses.field(metadata={"static": True})

    dtype, vocab_size, max_context = jnp.float32, VOCAB, 64

    def __call__(self, tokens, cache, batch):
        def step(carry, index, layer):
            x, cache = carry
            qkv = jnp.einsum("td,nde->nte", x, self.layers[index], precision="highest")
            q, k, v = qkv[:, :, None]
            if layer.latent_dim:
                k, v = jnp.split(k[:, 0], [layer.latent_dim], axis=1)
            if layer.borrows_from is None:
                cache = cache.write(index, k, v, batch)
            options = {"window": layer.window, "scale": 0.5, "implementation": "xla"}
            out = paged_attention(q, *cache.view(index, batch), **options)[:, 0]
            return jnp.tanh(x + 2 * jnp.tile(out, (1, DIM // out.shape[1]))), cache

        carry, layers = (
            (self.by_token[tokens] + self.by_position[batch.positions], cache),
            self.spec.layers,
        )
        if self.spec.stacked:
            carry = jax.lax.fori_loop(0, len(layers), lambda i, x: step(x, i, layers[0]), carry)
        else:
            for index, layer in enumerate(layers):
                carry = step(carry, index, layer)
        x, cache = carry
        last = x[jnp.cumsum(batch.q_lens) - 1]
        return jnp.einsum("td,vd->tv", last, self.by_token, precision="highest") / 2, cache


def unstacked(spec):
    return dataclasses.replace(spec, stacked=False) if spec.stacked else spec


def deep_toy(spec):
    rng = np.random.default_rng(0)
    shapes = (VOCAB, DIM), (64, DIM), (spec.num_layers, 3, DIM, DIM)
    by_token, by_position, layers = (jnp.float32(rng.standard_normal(shape)) for shape in shapes)
    return DeepToy(by_token, by_position, layers / 3, spec)

"""One of two processes that share a model over loopback: PORT RANK CHECKPOINT OUT."""

import functools
import json
import sys

import jax

from pkvjax import LLM
from tests.sharding.meshes import OPTIONS, PROMPT_LENS, PROMPTS

TEXTS = [row[:length].tolist() for row, length in zip(PROMPTS, PROMPT_LENS, strict=True)]
SIZES = {"page_size": 8, "max_seqs": 4, "max_batch_tokens": 16, "prefix_caching": False}
ENDS = {name: OPTIONS[name] for name in ("max_new_tokens", "eos_ids")}


def connect(port, rank):
    from jax._src.lib import _jax

    # Left alone, Gloo listens on whatever address the machine's name has.
    gloo = _jax.make_gloo_tcp_collectives
    _jax.make_gloo_tcp_collectives = functools.partial(gloo, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, 2, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )


def main(port, rank, checkpoint, out):
    connect(port, int(rank))
    llm = LLM(checkpoint, mesh=jax.sharding.Mesh(jax.devices(), ("model",)), **SIZES)
    tokens = [[] for _ in TEXTS]
    for chunk in llm.stream(TEXTS, **ENDS):
        if not any(tokens):
            keys, _ = llm.cache.gather(0, int(llm.cache.lengths.argmax()))
        tokens[chunk.index].append(chunk.token)
    shards = llm.cache.layers[0].data.addressable_shards
    report = {
        "tokens": tokens,
        "heads held here": sum(shard.data.shape[2] for shard in shards),
        "heads gathered": int(keys.any(axis=(0, 2)).sum()),
    }
    llm.model.save_pretrained(out)
    try:
        llm.model.save_pretrained(f"{out}/config.json/inside-a-file")
    except OSError:
        report["both learn of a failed save"] = True
    print(json.dumps(report))


if __name__ == "__main__":
    main(*sys.argv[1:])

"""From a fused QKV projection to the queries and the pool, with their norms and RoPE."""

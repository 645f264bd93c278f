"""Flax layers, the model families, and `CausalLM`."""

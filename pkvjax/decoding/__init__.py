"""Sampling, generation and beam search, all inside jit."""

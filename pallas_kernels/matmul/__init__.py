"""Matmuls with a model's weights: for a few tokens, for many, and in groups for experts."""

"""Paged attention and its gradient in plain XLA."""

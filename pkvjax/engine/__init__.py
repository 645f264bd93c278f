"""Continuous batching: text in, text out."""

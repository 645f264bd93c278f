"""Pools of pages, batches, and writing, copying and swapping. There is no allocator here."""

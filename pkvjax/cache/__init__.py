"""A cache's geometry, its page table and prefix index, and `KVCache`."""

"""Pages, batches and the sequences that own them."""

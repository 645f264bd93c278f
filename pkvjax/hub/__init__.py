"""A checkpoint's files: finding them, and reading configs, weights and the tokenizer."""

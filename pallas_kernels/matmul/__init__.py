"""A few tokens times a large matrix, with a fused prologue and epilogue."""

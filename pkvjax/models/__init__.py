"""Config reading, Flax layers and checkpoint loading."""

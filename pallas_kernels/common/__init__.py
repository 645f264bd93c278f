"""What all kernels share: inline PTX, layouts, the target GPU and launching under shard_map."""

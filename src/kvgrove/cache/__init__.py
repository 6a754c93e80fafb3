"""Writing, reading and moving the paged KV cache. The public names are in `kvgrove.cache_ops`."""

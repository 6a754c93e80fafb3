"""The planner for the GPU. `build.py` launches its Triton kernels, in this order:

sorting.py   clamp_lengths, rank_rows, scatter_rows
tiles.py     cut_q_tiles
balance.py   balance_q_tiles
write.py     write_kv_tiles, write_items, publish

The host's planner has files of the same names, which explain the algorithms.
"""

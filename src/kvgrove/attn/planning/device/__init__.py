"""The planner for the GPU. `build.py` launches its Triton kernels, in this order:

sorting.py   clamp_lengths, rank_rows, scatter_rows
tiles.py     cut_row_tiles, list_q_tiles
balance.py   balance_q_tiles
segments.py  choose_segments, in deterministic mode
write.py     write_kv_tiles, write_items
segments.py  write_segments, in deterministic mode
write.py     publish

The host's planner has files of the same names, which explain the algorithms.
"""

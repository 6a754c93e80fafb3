"""The planner for the GPU. `build.py` launches its Triton kernels, in this order:

sorting.py   measure_rows, rank_rows, link_rows
tiles.py     cut_q_tiles
balance.py   balance_q_tiles
write.py     write_kv_tiles, write_items, publish
"""

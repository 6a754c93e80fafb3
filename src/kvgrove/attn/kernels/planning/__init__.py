"""The kernels that plan on the GPU, in the order in which they run:

sort.py    measure_rows, rank_rows, link_rows
cut.py     cut_bands
deal.py    deal_bands
write.py   write_steps, write_items, publish
"""

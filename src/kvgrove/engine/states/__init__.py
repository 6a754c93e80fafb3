"""Recurrent and convolution layers, on the slots that `blocks/states.py` hands out."""

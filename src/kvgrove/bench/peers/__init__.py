"""Other libraries' kernels, called as their own users call them."""

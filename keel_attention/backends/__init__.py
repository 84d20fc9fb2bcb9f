"""What computes a call: the INT8 kernels, or PyTorch."""

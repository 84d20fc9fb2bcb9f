"""PyTorch's attention, in bounded memory."""

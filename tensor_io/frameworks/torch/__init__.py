"""PyTorch: its `tensors`, and the holders of its `objects`."""

"""Adapts PyTorch. Start with `tensors` for its arrays, and `objects` for its `modules` and `optimizers`."""

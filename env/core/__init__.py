"""Holds tensors' memory and types, which the calls need with or without the runtime."""

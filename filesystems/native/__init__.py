"""Holds what the TensorFlow plugin and the C library share: the build, and both ends of a call from C into Python."""

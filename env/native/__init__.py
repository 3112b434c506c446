"""Holds the linkable C library: its header, its sources, and the Python that they call, in `face`."""

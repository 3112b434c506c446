"""Reads HDF5. Its C library can crash or loop on one damaged byte, so it runs only in child processes.

That also keeps h5py's lock out of this process, where it could deadlock with the thread that does remote I/O.

| module | does |
|---|---|
| `datasets` | turns a file's datasets into tensors, most of which are plain runs of bytes |
| `children` | starts and keeps the children, serves their reads, and says what the end of one means |
| `child` | is their program |
"""

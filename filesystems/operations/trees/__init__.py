"""Work on a whole directory tree, all of it built on the one walker in `walking`."""

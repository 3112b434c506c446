"""`python -m tensor_io` is the `tensorenv` command."""

from .cli import main

if __name__ == "__main__":
    main()

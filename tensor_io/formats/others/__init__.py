"""Other libraries' formats, which are read and never written. No code from a file runs."""

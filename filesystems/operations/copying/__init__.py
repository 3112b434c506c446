"""Copying files so that each checkpoint arrives whole. Start at `copier` for many files, and `transfer` for one."""

"""Defines the stores whose files change together, commit by commit, as those of a repository on the Hub do.

Work that reads several files of one calls `Location.at_one_commit` first, and then sees nothing of a later commit.
"""

from __future__ import annotations

from abc import abstractmethod

from .backend import Backend


class OneCommitBackend(Backend):
    """One commit of a store. A call gives a `ReplacedError` if the store has since dropped that commit."""

    repository: BackendWithCommits

    @abstractmethod
    def commit(self) -> str:
        """Its name, for `at_one_commit` in any process. Empty if the store does not tell. This may take a request."""


class BackendWithCommits(Backend):
    """A store that has the newest commit at each call."""

    @abstractmethod
    def at_one_commit(self, commit: str = "") -> OneCommitBackend:
        """The store at that commit; by default, at the one that its first request finds. It makes no request."""

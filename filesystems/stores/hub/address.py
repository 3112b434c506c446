"""Works out which repository or bucket an `hf://` URL names, and where the Hub serves it."""

from __future__ import annotations

from typing import NamedTuple
from urllib.parse import quote, unquote

from huggingface_hub.utils import validate_repo_id

from ...core.paths import HUB_KINDS
from ...errors import InvalidArgumentError


class Address(NamedTuple):
    """A repository at a revision, or a bucket.

    Its routes are the part of a URL after the endpoint. They are those of huggingface_hub, whose oldest versions know
    no buckets.
    """

    kind: str  # one of HUB_KINDS
    name: str  # owner/name
    revision: str = ""  # a branch, a tag or a commit; a bucket has none

    @classmethod
    def parse(cls, authority: str) -> Address:
        """Takes `[KIND/]OWNER/NAME[@REVISION]`, and refuses what huggingface_hub's `parse_hf_uri` does."""
        kind, _, rest = authority.partition("/")
        if f"{kind}s" in HUB_KINDS:
            raise InvalidArgumentError(f"the kind of a repository is plural, as in hf://{kind}s/owner/name")
        if kind not in HUB_KINDS:
            kind, rest = "models", authority
        name, at, revision = rest.lstrip("/").partition("@")
        if name.count("/") != 1 or name.endswith("/"):
            raise InvalidArgumentError("the URL names no repository with its owner, as in hf://owner/name/path")
        if kind == "buckets":
            if at:
                raise InvalidArgumentError("a bucket has no revisions, so leave out the @")
            return cls(kind, name)
        validate_repo_id(name)
        if at and not revision:
            raise InvalidArgumentError("a branch, a tag or a commit must follow the @")
        return cls(kind, name, unquote(revision) or "main")

    @property
    def is_bucket(self) -> bool:
        return self.kind == "buckets"

    @property
    def _at_revision(self) -> str:
        return "/" + quote(self.revision, safe="") if self.revision else ""

    def file_route(self, path: str) -> str:
        """Gives the route that answers with a file's bytes, or with a redirect to them."""
        kind = "" if self.kind == "models" else f"/{self.kind}"
        return f"{kind}/{quote(self.name)}/resolve{self._at_revision}{quote(path)}"

    def tree_route(self, path: str) -> str:
        """Gives the route that lists one level of a directory."""
        below = "/" + quote(path[1:], safe="") if path != "/" else ""
        return f"/api/{self.kind}/{quote(self.name)}/tree{self._at_revision}{below}?recursive=false"

    def revision_route(self) -> str:
        """Gives the route that tells which commit the revision stands for."""
        return f"/api/{self.kind}/{quote(self.name)}/revision{self._at_revision}"

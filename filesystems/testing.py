"""The status suite, for the author of a backend. It needs pytest.

    class TestMyStore(filesystems.testing.StatusSuite):
        @pytest.fixture
        def root(self):
            filesystems.register("myfs", MyBackend())
            return "myfs://bucket"      # an empty, writable directory

Each cell of TensorFlow's status table is a test, and checks that a failure has changed nothing.
"""

from __future__ import annotations

import gc
from collections.abc import Callable

import pytest

from . import gfile
from .core.backend import WriteMode
from .core.location import Location
from .errors import Code, FailedPreconditionError, OpError, UnimplementedError
from .operations import basic
from .operations.copying import renaming, transfer
from .operations.opening.atomic import atomic_write
from .operations.trees import globbing
from .operations.trees.removal import TreeRemoval
from .operations.urls.registry import locate
from .streams.reading import RandomAccessFile, memory_region
from .streams.writing import WritableFile

__all__ = ["StatusSuite"]

_TREE = {"file": b"old", "other": b"second", "directory/inner": b"inner"}
_SITUATIONS = {
    "missing": "new",
    "parent-missing": "nowhere/new",
    "parent-is-file": "file/new",
    "file": "file",
    "directory": "directory",
}
_OK, _NF, _FP, _AE = Code.OK, Code.NOT_FOUND, Code.FAILED_PRECONDITION, Code.ALREADY_EXISTS

# Each operation is given the path and another file that exists. The codes are in the order of _SITUATIONS.
_TABLE: dict[str, tuple[Callable[[Location, Location], object], tuple[Code, ...]]] = {
    "new_random_access_file": (lambda path, _: RandomAccessFile(path).close(), (_NF, _NF, _FP, _OK, _FP)),
    "new_writable_file": (lambda path, _: WritableFile(path).close(), (_OK, _NF, _FP, _OK, _FP)),
    "new_appendable_file": (lambda path, _: WritableFile(path, WriteMode.APPEND).close(), (_OK, _NF, _FP, _OK, _FP)),
    "atomic_write": (lambda path, _: atomic_write(path.url).close(), (_OK, _NF, _FP, _OK, _FP)),
    "memory_region": (lambda path, _: memory_region(path), (_NF, _NF, _FP, _OK, _FP)),
    "create_dir": (lambda path, _: basic.create_dir(path), (_OK, _NF, _FP, _AE, _AE)),
    "recursively_create_dir": (lambda path, _: basic.create_dirs(path), (_OK, _OK, _FP, _FP, _OK)),
    "delete_file": (lambda path, _: basic.delete_file(path), (_NF, _NF, _FP, _OK, _FP)),
    "delete_dir": (lambda path, _: basic.delete_dir(path), (_NF, _NF, _FP, _FP, _FP)),
    "delete_recursively": (lambda path, _: TreeRemoval().run(path), (_NF, _NF, _FP, _OK, _OK)),
    "rename_source": (lambda path, other: renaming.rename(path, other), (_NF, _NF, _FP, _OK, _FP)),
    "rename_target": (lambda path, other: renaming.rename(other, path), (_OK, _NF, _FP, _OK, _FP)),
    "copy_source": (lambda path, other: transfer.copy_file(path, other), (_NF, _NF, _FP, _OK, _FP)),
    "copy_target": (lambda path, other: transfer.copy_file(other, path), (_OK, _NF, _FP, _OK, _FP)),
    "stat": (lambda path, _: basic.stat(path), (_NF, _NF, _FP, _OK, _OK)),
    "get_file_size": (lambda path, _: basic.file_size(path), (_NF, _NF, _FP, _OK, _FP)),
    "get_children": (lambda path, _: basic.children(path), (_NF, _NF, _FP, _FP, _OK)),
    "get_matching_paths": (lambda path, _: globbing.glob(path.url), (_OK, _OK, _OK, _OK, _OK)),
}
_CHANGES_NOTHING = (
    "new_random_access_file",
    "memory_region",
    "stat",
    "get_file_size",
    "get_children",
    "get_matching_paths",
)


def _write(url: str, data: bytes) -> None:
    with gfile.GFile(url, "wb") as file:
        file.write(data)


def _read(url: str) -> bytes:
    with gfile.GFile(url, "rb") as file:
        return bytes(file.read())


def _contents(root: str) -> dict[str, bytes]:
    urls = [gfile.join(directory, name) for directory, _, names in gfile.walk(root) for name in names]
    top = locate(root)
    below = (top.syntax.spelled_like("/", locate(url).path.removeprefix(top.path)).lstrip("/") for url in urls)
    return dict(zip(below, map(_read, urls), strict=True))


def _code(action: Callable[[], object]) -> Code:
    try:
        action()
    except OpError as error:
        return Code(error.error_code)
    return Code.OK


class StatusSuite:
    """The tests that every store must pass.

    Subclass it with a `root` fixture. For a read-only store, override `fill` to put files there another way.
    """

    def fill(self, root: str, files: dict[str, bytes]) -> None:
        """Writes these files below `root`, with their directories."""
        for name, data in files.items():
            gfile.makedirs(locate(gfile.join(root, name)).parent.url)
            _write(gfile.join(root, name), data)

    @pytest.fixture
    def tree(self, root: str) -> str:
        """The root, with a few files in it."""
        self.fill(root, _TREE)
        return root

    @pytest.fixture
    def writable(self, tree: str) -> str:
        """The same as `tree`, but skips the test on a read-only store."""
        if not locate(tree).backend.guarantees.writable:
            pytest.skip("the store is read-only")
        return tree

    @pytest.mark.parametrize("situation", _SITUATIONS)
    @pytest.mark.parametrize("operation", _TABLE)
    def test_status_table(self, tree: str, operation: str, situation: str) -> None:
        action, codes = _TABLE[operation]
        expected = codes[list(_SITUATIONS).index(situation)]
        guarantees = locate(tree).backend.guarantees
        if situation == "parent-missing" and not guarantees.real_directories:
            expected = codes[0]
        if not guarantees.writable and operation not in _CHANGES_NOTHING:
            expected = Code.UNIMPLEMENTED
        if operation == "new_appendable_file" and not guarantees.append:
            expected = Code.UNIMPLEMENTED
        path, other = locate(gfile.join(tree, _SITUATIONS[situation])), locate(gfile.join(tree, "other"))
        assert _code(lambda: action(path, other)) == expected
        if expected != Code.OK or operation in _CHANGES_NOTHING:
            assert _contents(tree) == _TREE

    def test_listing_stat_and_glob_agree(self, tree: str) -> None:
        assert sorted(gfile.listdir(tree)) == ["directory", "file", "other"]
        assert [gfile.stat(url).is_directory for url in gfile.glob(gfile.join(tree, "*"))] == [True, False, False]
        assert [gfile.stat(url).length for url in gfile.glob(gfile.join(tree, "*/in*"))] == [5]
        assert gfile.glob(gfile.join(tree, "nowhere/*")) == []

    @pytest.mark.parametrize(("offset", "size"), [(0, 6), (2, 3), (3, 0), (4, 9), (6, 1), (9, 2)])
    def test_a_ranged_read_gives_just_that_range(self, tree: str, offset: int, size: int) -> None:
        with RandomAccessFile(locate(gfile.join(tree, "other"))) as file:
            assert file.read(offset, size) == b"second"[offset : offset + size]

    def test_an_empty_file_has_no_memory_region(self, root: str) -> None:
        self.fill(root, {"empty": b""})
        assert _code(lambda: memory_region(locate(gfile.join(root, "empty")))) == Code.INVALID_ARGUMENT

    def test_writing_empties_and_appending_keeps(self, writable: str) -> None:
        _write(gfile.join(writable, "other"), b"2")
        try:
            with gfile.GFile(gfile.join(writable, "file"), "ab") as file:
                assert file.tell() == 3
                file.write(b"+new")
        except UnimplementedError:
            assert _contents(writable) == {**_TREE, "other": b"2"}
        else:
            assert _contents(writable) == {**_TREE, "other": b"2", "file": b"old+new"}

    def test_sync_publishes_and_a_closed_file_refuses(self, writable: str) -> None:
        url = gfile.join(writable, "log")
        with WritableFile(locate(url)) as file:
            for count in (1, 2):
                file.append(b"ab")
                file.sync()
                assert _read(url) == b"ab" * count
        assert _code(lambda: file.append(b"late")) == Code.FAILED_PRECONDITION

    def test_rename_and_copy_replace_a_file(self, writable: str) -> None:
        file, other, inner = (gfile.join(writable, name) for name in _TREE)
        gfile.copy(other, inner, overwrite=True)
        gfile.rename(file, other, overwrite=True)
        gfile.rename(other, other, overwrite=True)
        assert _contents(writable) == {"other": b"old", "directory/inner": b"second"}

    def test_rename_checks_its_target_first(self, writable: str) -> None:
        with pytest.raises(FailedPreconditionError, match="target path is a directory"):
            renaming.rename(locate(gfile.join(writable, "missing")), locate(gfile.join(writable, "directory")))

    def test_a_made_directory_exists_while_empty(self, writable: str) -> None:
        made = gfile.join(writable, "made")
        gfile.mkdir(made)
        _write(gfile.join(made, "passing"), b"")
        gfile.remove(gfile.join(made, "passing"))
        assert gfile.listdir(made) == []
        basic.delete_dir(locate(made))
        assert not gfile.exists(made)

    @pytest.mark.parametrize(("name", "decoy"), [("a[1]", "a1"), ("a*", "ab"), ("a?versionId=1", "a"), ("a?", "a")])
    def test_names_are_literal(self, writable: str, name: str, decoy: str) -> None:
        if {*name} & {*locate(writable).syntax.forbidden}:
            pytest.skip("the store can have no such name")
        self.fill(writable, {decoy: b"decoy", name: b"meant"})
        url = gfile.join(writable, name)
        assert _read(url) == b"meant"
        gfile.rename(url, url + "2")
        gfile.copy(url + "2", url)
        gfile.remove(url)
        assert _contents(writable) == {**_TREE, decoy: b"decoy", name + "2": b"meant"}

    def test_atomic_write_is_all_or_nothing(self, writable: str) -> None:
        url = gfile.join(writable, "file")
        with pytest.raises(KeyError), atomic_write(url) as file:
            file.write(bytes(1 << 19))
            file.flush()
            assert _read(url) == b"old"
            raise KeyError
        atomic_write(url).write(b"dropped")
        gc.collect()
        assert _code(lambda: atomic_write(url, overwrite=False).close()) == Code.ALREADY_EXISTS
        assert _contents(writable) == _TREE
        with atomic_write(url) as file:
            file.write(b"new")
        assert _contents(writable) == {**_TREE, "file": b"new"}

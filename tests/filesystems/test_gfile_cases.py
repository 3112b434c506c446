"""Replays what was recorded from tf.io.gfile."""

import copy

import pytest

from filesystems import errors, gfile
from tests.support import recorded
from tests.support.internals import locate
from tests.support.stores import READ_ONLY, WRITABLE, on, one_object_store, one_server_each

CASES = recorded.load_cases("gfile_cases.json")
FP = {"error": "FAILED_PRECONDITION"}
SAME = "the tree is unchanged"


def gives(value):
    return {"result": value}


def lines(*texts):
    return gives([{"bytes": text} for text in texts])


CRLF = ["one\r\n", "two\r\n", "\r\n", "end"]

# What we do instead of each recorded deviation: the outcomes that differ, by call number, and the final tree.
DEVIATIONS = {
    "mkdir/existing-file": ({0: {"error": "ALREADY_EXISTS"}}, SAME),
    "rename/file-url-mixed": ({0: gives(None), 1: gives(None)}, {"c": "alpha", "e": "bravo bravo"}),
    "copy/onto-itself-overwrite": ({}, SAME),
    "copy/onto-itself-other-spelling": ({}, SAME),
    "copy/source-is-directory": ({0: FP}, SAME),
    "copy/source-is-directory-overwrite": ({0: FP}, SAME),
    "glob/bytes": ({0: gives(["{root}/c.csv"])}, SAME),
    "glob/pathlike": ({0: gives(["{root}/c.csv"]), 1: gives(["{root}/c.csv"])}, SAME),
    "glob/double-slash": ({0: gives(["{root}/d/sub", "{root}/d/x.txt"])}, SAME),
    "walk/onerror-missing": ({0: gives([])}, SAME),
    "paths/nul": ({0: {"error": "INVALID_ARGUMENT"}}, SAME),
    "symlink/rmtree-link-to-directory": ({0: gives(None)}, {"d/sub/y.txt": "yy", "d/x.txt": "x"}),
    "read-r/crlf-lines": ({0: gives(CRLF), 1: gives(CRLF)}, SAME),
    "read-rb/crlf-lines": ({0: lines(*CRLF), 1: lines(*CRLF)}, SAME),
    "read/lone-carriage-return": ({0: gives({"bytes": "a\rb\rc\n"})}, SAME),
    "read/text-splits-character": ({1: gives("hé"), 2: gives(3), 3: gives("llo\n日本語\n😀!")}, SAME),
    "read/text-count-is-bytes": ({1: gives("日本語"), 2: gives(9)}, SAME),
    "read/none-count": ({1: gives({"bytes": "alpha"})}, SAME),
    "read/readline-limit": ({1: gives({"bytes": "on"})}, SAME),
    "read/directory-lines": ({0: FP}, SAME),
    "write-w/nothing-written": ({}, {"a.txt": "", "o": ""}),
    "write-a/nothing-written": ({}, {"a.txt": "alpha", "o": ""}),
    "write/seekable": ({2: gives(False)}, {"o": "x"}),
    "write/returns-none": ({1: gives(2), 3: gives(3)}, {"n.bin": "0123456789", "o": "ab"}),
    "append/reader-at-end-misses-growth": ({3: gives("+more")}, {"a.txt": "alpha+more"}),
    "r+/write-empties-file": ({}, {"n.bin": "0123X56789"}),
    "r+/missing-write": ({0: {"error": "NOT_FOUND"}}, SAME),
    "w+/read-before-write": ({0: gives("")}, {"a.txt": ""}),
    "w+/read-without-flush": ({2: gives(5), 4: gives("hello")}, {"o": "hello"}),
    "w+/seek-then-write": ({}, {"o": "Jello"}),
    "a+/missing-read": ({0: gives("")}, {"no": ""}),
    "close/then-read": ({3: FP}, SAME),
    "close/then-write": ({3: FP}, {"o": "precious"}),
    "close/then-tell": ({3: FP}, {"o": "precious"}),
}
# Likewise, for what TensorFlow refuses and Python's own files take.
EXTENSIONS = {"mode/t-and-x-are-refused": ({0: {}, 1: {}, 2: {"error": "ALREADY_EXISTS"}}, {"a.txt": ""})}


def expected_case(name):
    case = copy.deepcopy(CASES[name])
    if "deviation" in case or name in EXTENSIONS:
        outcomes, final = (DEVIATIONS | EXTENSIONS)[name]
        case["final"] = case["tree"] if final is SAME else final
        for number, outcome in outcomes.items():
            call = case["calls"][number]
            case["calls"][number] = {key: call[key] for key in call.keys() - {"result", "error"}} | outcome
    return case


def only_reads(case):
    for call in case["calls"]:
        mode = [*call.get("args", ()), "r", "r"][1] if call["call"] == "GFile" else "r"
        if call["call"] in ("mkdir", "makedirs", "remove", "rmtree", "copy", "rename") or mode not in ("r", "rb"):
            return False
    return not case["name"].startswith("join/")


def call_method(file, name, *args, **kwargs):
    if name in ("name", "mode"):
        return getattr(file, name)
    if name == "__exit__":
        return bool(file.__exit__(None, None, None))
    result = getattr(file, name)(*args, **kwargs)
    return list(result) if name == "__iter__" else result is file if name == "__enter__" else result


def walk_rows(call, args, kwargs):
    rows = []
    for directory, directories, files in gfile.walk(*args, **kwargs):
        rows.append([directory, sorted(directories), sorted(files)])
        directories[:] = [name for name in directories if name not in call.get("prune", ())]
    topdown = kwargs.get("topdown", [*args, True][1])
    order = [row[0] for row in rows]
    for directory, directories, _ in rows:
        for child in {gfile.join(directory, name) for name in directories} & set(order):
            assert (order.index(directory) < order.index(child)) == topdown
    return sorted(rows, key=lambda row: locate(row[0]).path, reverse=not topdown)


def perform(call, files, url):
    name, args = call["call"], recorded.decode(call.get("args", []), url)
    kwargs = {key: recorded.decode(value, url) for key, value in call.get("kwargs", {}).items()}
    if "on" in call:
        return call_method(files[call["on"]], name, *args, **kwargs)
    if name == "walk":
        return walk_rows(call, args, kwargs)
    result = getattr(gfile, name)(*args, **kwargs)
    if "as" in call:
        files[call["as"]] = result
    if "with" in call:
        with result:
            return call_method(result, *recorded.decode(call["with"], url))
    if name == "stat":
        return {"is_directory": True} if result.is_directory else {"is_directory": False, "length": result.length}
    return sorted(result) if name in ("glob", "listdir") else result


def replay(store, name):
    case = expected_case(name)
    recorded.build(store, case["tree"])
    url, files = recorded.substitution(store), {}
    for call in case["calls"]:
        if "error" in call:
            with pytest.raises(Exception) as raised:
                perform(call, files, url)
            error = raised.value
            found = errors.Code(error.error_code).name if isinstance(error, errors.OpError) else type(error).__name__
            assert found == call["error"], (call, error)
        else:
            result = perform(call, files, url)
            assert "result" not in call or result == recorded.decode(call["result"], url), call
    for file in files.values():
        file.close()
    recorded.assert_tree(store, case["final"])


def test_every_deviation_has_an_expectation():
    assert set(DEVIATIONS) == {name for name, case in CASES.items() if "deviation" in case}


@on("local")
@pytest.mark.parametrize(
    "name", recorded.names_on_disk(CASES, "glob/case-sensitive", "glob/escaped-directory", "paths/file-url-localhost")
)
def test_local(store, name, monkeypatch):
    monkeypatch.chdir(store.disk)
    replay(store, name)


@on(*WRITABLE[1:])
@one_object_store
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["portable"]])
def test_portable(store, name):
    replay(store, name)


@on(*READ_ONLY)
@one_server_each
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["portable"] and only_reads(case)])
def test_portable_reads(store, name):
    replay(store, name)

"""Each scenario runs on our operations and on tf.raw_ops, which must give the same outputs, codes and files."""

from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf

import env
from tests.support.c_calls import Several, operation, outcome, values_of
from tests.support.checkpoints import prefix_of
from tests.support.helpers import flip_bit

INPUTS = {
    "SaveV2": ("prefix", "tensor_names", "shape_and_slices", "tensors"),
    "RestoreV2": ("prefix", "tensor_names", "shape_and_slices"),
    "MergeV2Checkpoints": ("checkpoint_prefixes", "destination_prefix"),
    "ShardedFilename": ("basename", "shard", "num_shards"),
    "ReadFile": ("filename",),
    "WriteFile": ("filename", "contents"),
    "MatchingFiles": ("pattern",),
}
M = np.arange(12, dtype=np.float32).reshape(4, 3)


def ours(name, *inputs, **attrs):
    outputs, code, _ = outcome(env.TFE_Execute, operation(name, *inputs, **attrs))
    return code.name if code else [(array.dtype, array.tolist()) for array in map(values_of, outputs)]


def theirs(name, *inputs, **attrs):
    attrs = {key: list(map(int, value)) if isinstance(value, list) else value for key, value in attrs.items()}
    try:
        outputs = getattr(tf.raw_ops, name)(**dict(zip(INPUTS[name], inputs, strict=True)), **attrs)
    except tf.errors.OpError as error:
        return env.TF_Code(error.error_code).name
    outputs = [] if outputs is None else outputs if isinstance(outputs, list) else [outputs]
    arrays = [np.asarray(each.numpy(), object if each.dtype == tf.string else None) for each in outputs]
    return [(array.dtype, array.tolist()) for array in arrays]


def save(prefix, *entries):
    names, specs, tensors = zip(*entries, strict=True)
    return "SaveV2", (prefix, list(names), list(specs), Several(tensors)), {}


def restore(prefix, name, spec="", dtype=env.TF_FLOAT):
    return "RestoreV2", (prefix, [name], [spec]), {"dtypes": [dtype]}


def merge(prefixes, destination="c", **attrs):
    return "MergeV2Checkpoints", (prefixes, destination), attrs


def call(name, *inputs):
    return name, inputs, {}


WHOLE = save("c", ("m", "", M), ("s", "", np.array([b"a", b""], object)))
TOP, BOTTOM = ("m", "4 3 0,1:-", M[:1]), ("m", "4 3 1,3:-", M[1:])
PARTS = [save("t/a", TOP, ("x", "", M)), save("t/b", BOTTOM, ("y", "", M))]
FILES = [call("WriteFile", name, b"\0data") for name in ("d/b.txt", "d/a.txt", "d/e/c.txt")]
SAME = {
    "whole": [WHOLE, restore("c", "m"), restore("c", "s", dtype=env.TF_STRING), restore("c", "m", "4 3 1,2:2,1")],
    "replace": [WHOLE, save("c", ("n", "", M)), restore("c", "m"), restore("c", "n")],
    "new-directory": [save("a/c", ("m", "", M))],
    "slices": [save("c", BOTTOM, TOP), restore("c", "m"), restore("c", "m", "4 3 0,2:1,2")],
    "slice-that-is-whole": [save("c", ("m", "4 3 -:-", M)), save("d", ("m", "4 3 0,4:0,3", M))],
    "spelled-out-axis": [save("c", ("m", "4 3 0,1:0,3", M[:1])), restore("c", "m", "4 3 0,1:-")],
    "gap": [save("c", TOP), restore("c", "m"), restore("c", "m", "4 3 0,1:-")],
    "bad-restores": [
        WHOLE,
        restore("missing", "m"),
        restore("c", "missing"),
        restore("c", "m", dtype=env.TF_INT32),
        *(restore("c", "m", spec) for spec in ("5 3 0,1:-", "junk", "4 3 0,0:-", "4 3 -1,2:-")),
        ("RestoreV2", ("c", ["m"], ["", ""]), {"dtypes": [env.TF_FLOAT]}),
        ("RestoreV2", (["c", "c"], ["m"], [""]), {"dtypes": [env.TF_FLOAT]}),
    ],
    "bad-saves": [
        *(save("c", ("m", spec, M)) for spec in ("junk", "4 3 0,1:-", "4 -")),
        save("c", ("m", "", M), ("m", "", M)),
        call("SaveV2", "c", ["m", "n"], ["", ""], Several([M])),
    ],
    "damage": [WHOLE, lambda: flip_bit("c.data-00000-of-00001", 3), restore("c", "m"), restore("c", "m", "4 3 0,1:-")],
    "v1": [
        restore(str(prefix_of("v1_plain")), name) for name, _ in tf.train.list_variables(str(prefix_of("v1_plain")))
    ],
    "merge": [*PARTS, merge(["t/a", "t/b"]), restore("c", "m"), restore("c", "y")],
    "merge-backwards": [*PARTS, merge(["t/b", "t/a"], "new/c"), restore("new/c", "m")],
    "merge-slices-only": [
        save("t/x", ("x", "", M)),
        save("t/a", TOP),
        save("t/b", BOTTOM),
        merge(["t/x", "t/a", "t/b"]),
    ],
    "merge-keeping-directories": [*PARTS, merge(["t/a", "t/b"], delete_old_dirs=False)],
    "merge-missing": [*PARTS, merge(["t/a", "t/no"]), merge(["t/no", "t/b"], allow_missing_files=True)],
    "merge-nothing": [merge(["t/no"], allow_missing_files=True)],
    "merge-twice-named": [save("a", ("m", "", M)), save("b", ("m", "", M)), merge(["a", "b"])],
    "sharded-filename": [
        *(call("ShardedFilename", "p", np.int32(shard), np.int32(count)) for shard, count in [(3, 12), (-1, 123456)]),
        call("ShardedFilename", ["p"], np.int32(0), np.int32(1)),
    ],
    "files": [
        *FILES,
        call("WriteFile", "d/a.txt", b""),
        *(
            call("ReadFile", name)
            for name in ("d/a.txt", "d/b.txt", "missing", "d", "d/a.txt/x", "no://x", ["d/a.txt"])
        ),
        *(call("WriteFile", name, b"x") for name in ("d", "d/a.txt/x", "no://x/y")),
        call("WriteFile", "x", [b"x"]),
    ],
    "matching-files": [
        *FILES,
        *(call("MatchingFiles", each) for each in ("d/*.txt", "*/*/*", "none*", "d", ["d/b*", "d/*"], [["d"]])),
    ],
}
# The deliberate differences, as docs/from-tensorflow.md lists them: the last step's outcome is (ours, TensorFlow's).
DIFFERENT = {
    "new-directories": ([save("a/b/c", ("m", "", M))], [], "NOT_FOUND"),
    "save-outside": ([save("c", ("m", "4 3 2,4:-", M))], "INVALID_ARGUMENT", "INTERNAL"),
    "restore-outside": ([WHOLE, restore("c", "m", "4 3 3,2:-")], "INVALID_ARGUMENT", "INTERNAL"),
    "restore-wrong-rank": ([WHOLE, restore("c", "m", "4 3 0,1")], "INVALID_ARGUMENT", "INTERNAL"),
}


def play(engine, steps, directory, monkeypatch):
    directory.mkdir()
    monkeypatch.chdir(directory)
    outcomes = [step() if callable(step) else engine(step[0], *step[1], **step[2]) for step in steps]
    return outcomes, {str(path): path.is_file() and path.read_bytes() for path in Path().rglob("*")}


@pytest.mark.parametrize("steps", SAME.values(), ids=SAME)
def test_the_same_outputs_codes_and_files(steps, tmp_path, monkeypatch):
    found, files = play(ours, steps, tmp_path / "ours", monkeypatch)
    wanted, wanted_files = play(theirs, steps, tmp_path / "theirs", monkeypatch)
    assert not [(step, a, b) for step, a, b in zip(steps, found, wanted, strict=True) if a != b]
    assert files == {name: data for name, data in wanted_files.items() if ".tempstate" not in name}


@pytest.mark.parametrize(("steps", "our_outcome", "their_outcome"), DIFFERENT.values(), ids=DIFFERENT)
def test_the_deliberate_differences(steps, our_outcome, their_outcome, tmp_path, monkeypatch):
    assert play(ours, steps, tmp_path / "ours", monkeypatch)[0][-1] == our_outcome
    assert play(theirs, steps, tmp_path / "theirs", monkeypatch)[0][-1] == their_outcome


def test_merging_slices_of_different_shapes_which_aborts_tensorflows_process(tmp_path, monkeypatch):
    steps = [save("a", TOP), save("b", ("m", "5 3 1,3:-", M[1:])), merge(["a", "b"])]
    assert play(ours, steps, tmp_path / "ours", monkeypatch)[0][-1] == "INVALID_ARGUMENT"

"""The filesystem plugin, in real TensorFlow. Nothing can unload it, so each test has a process of its own."""

import json
import os
import signal
import subprocess
import sys

import pytest
import tensorflow as tf

import tensor_io
from filesystems import gfile
from filesystems.errors import Code
from tests.support import native
from tests.support.helpers import ROOT, environment, names, python, read, run
from tests.support.stores import on, one_server_each

START = """
import sys, tensorflow as tf
from filesystems.integrations import tensorflow as plugin
plugin.register()
root = sys.argv[1]
"""


def settings(sanitized=False):
    if not sanitized:
        return environment(**native.CACHE)
    runtimes = (run("cc", f"-print-file-name={name}").strip() for name in ("libasan.so", "libstdc++.so"))
    options = (
        "detect_leaks=0:alloc_dealloc_mismatch=0:new_delete_type_mismatch=0:detect_odr_violation=0"  # TensorFlow's
    )
    return environment(**native.CACHE, CFLAGS=native.SANITIZERS, LD_PRELOAD=" ".join(runtimes), ASAN_OPTIONS=options)


def in_tensorflow(store, code, *arguments, sanitized=False, **options):
    return python(store.setup_code + START + code, store.root, *arguments, env=settings(sanitized), **options)


SITUATIONS = ("new", "nowhere/new", "file/new", "file", "directory")
CONTRACT = {  # for a path that is missing, has no parent, has a file for its parent, is a file, and is a directory
    "new_random_access_file": "NF NF FP OK FP",
    "new_writable_file": "OK NF FP OK FP",
    "new_appendable_file": "OK NF FP OK FP",
    "memory_region": "NF NF FP OK FP",
    "create_dir": "OK NF FP AE AE",
    "recursively_create_dir": "OK OK FP FP OK",
    "delete_file": "NF NF FP OK FP",
    "delete_dir": "NF NF FP FP FP",
    "delete_recursively": "NF NF FP OK OK",
    "rename_source": "NF NF FP OK FP",
    "rename_target": "OK NF FP OK FP",
    "copy_source": "NF NF FP OK FP",
    "copy_target": "OK NF FP OK FP",
    "path_exists": "NF NF FP OK OK",
    "paths_exist": "NF NF FP OK OK",
    "stat": "NF NF FP OK OK",
    "is_directory": "NF NF FP FP OK",
    "get_file_size": "NF NF FP OK FP",
    "get_children": "NF NF FP FP OK",
    "get_matching_paths": "OK OK OK OK OK",
}
CODES = {"OK": Code.OK, "NF": Code.NOT_FOUND, "FP": Code.FAILED_PRECONDITION, "AE": Code.ALREADY_EXISTS}
OUTCOMES = {
    ("new_writable_file", "file"): (Code.OK, "1 then 9"),
    ("new_appendable_file", "file"): (Code.OK, "4 then 9"),
    ("memory_region", "file"): (Code.OK, "old"),
    ("memory_region", "empty"): (Code.INVALID_ARGUMENT, ""),
    ("read", "file"): (Code.OUT_OF_RANGE, "ld"),
    ("delete_recursively", "directory"): (Code.OK, "0 0"),
    ("delete_recursively", "new"): (Code.NOT_FOUND, "0 1"),
    ("delete_dir", "hollow"): (Code.OK, ""),
    ("stat", "file"): (Code.OK, "3"),
    ("stat", "directory"): (Code.OK, "directory"),
    ("get_file_size", "file"): (Code.OK, "3"),
    ("paths_exist", "new"): (Code.NOT_FOUND, "not all"),
    ("get_children", "directory"): (Code.OK, "inner\n"),
    ("get_children", "hollow"): (Code.OK, ""),
    ("get_matching_paths", "[^a]i*/in???"): (Code.OK, "/directory/inner\n"),
}
PERFORM = """
import ctypes, json
from filesystems import gfile
judge, shown = ctypes.CDLL(sys.argv[2]), ctypes.c_char_p()
for number, (operation, name) in enumerate(json.loads(sys.argv[3])):
    top = f"{root}/{number}"
    code = judge.perform(operation.encode(), f"{top}/{name}".encode(), f"{top}/other".encode(), ctypes.byref(shown))
    print(json.dumps([code, shown.value.decode().replace(top, "")]))
"""


@on("sftp", "minio")
@pytest.mark.turns("store")
def test_the_contracts_codes(store):
    wanted = {
        (operation, name): (CODES[code], None)
        for operation, codes in CONTRACT.items()
        for name, code in zip(SITUATIONS, codes.split(), strict=True)
    }
    if store.kind == "minio":  # where a parent need not exist
        wanted |= {(operation, "nowhere/new"): wanted[operation, "new"] for operation in CONTRACT}
    wanted |= OUTCOMES
    tree = {"directory/inner": b"inner", "file": b"old", "other": b"second"}
    for number, (_, name) in enumerate(wanted):
        more = {"empty": {"empty": b""}, "hollow": {"hollow": None}}.get(name, {})
        store.fill({f"{number}/{path}": data for path, data in (tree | more).items()})
    flags = (*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags(), "-shared", "-fPIC", "-w")
    judge = native.compiled(native.SOURCES / "tensorflow_env.cc", *flags, compiler="c++")
    lines = in_tensorflow(store, PERFORM, judge, json.dumps(list(wanted)), sanitized=True).stdout.splitlines()
    for number, (case, (code, shown)) in enumerate(zip(wanted, map(json.loads, lines), strict=True)):
        assert (code, wanted[case][1] is None or shown) == (
            wanted[case][0],
            wanted[case][1] is None or wanted[case][1],
        ), case
        if code != Code.OK:
            assert {path: read(store.url(f"{number}/{path}")) for path in tree} == tree, case


WORK = """
import numpy as np
shards = [f"{root}/data/{n}.tfrecord" for n in range(4)]
records = [[np.random.default_rng([n, k]).bytes(k * 37 % 30_000) for k in range(700)] for n in range(4)]
tf.io.gfile.makedirs(f"{root}/data")
for shard, its_records in zip(shards, records):
    with tf.io.TFRecordWriter(shard) as writer:
        for record in its_records:
            writer.write(record)
files = tf.data.Dataset.list_files(f"{root}/data/*.tfrecord")
found = files.interleave(tf.data.TFRecordDataset, cycle_length=4, num_parallel_calls=4).batch(100)
assert sorted(each for batch in found for each in batch.numpy()) == sorted(sum(records, []))

model = tf.Module()
model.w = tf.Variable([1.0, 2.0])
manager = tf.train.CheckpointManager(tf.train.Checkpoint(model=model), f"{root}/run", max_to_keep=2)
for _ in range(4):
    model.w.assign_add([1, 1])
    manager.save()
model.w.assign([0, 0])
manager.checkpoint.restore(tf.train.latest_checkpoint(f"{root}/run")).assert_consumed()
assert model.w.numpy().tolist() == [5, 6]

model.scale = tf.function(lambda x: x * model.w, input_signature=[tf.TensorSpec([2])])
tf.saved_model.save(model, f"{root}/saved")
loaded = tf.saved_model.load(f"{root}/saved")
assert loaded.scale([2.0, 2.0]).numpy().tolist() == [10, 12]

with (writer := tf.summary.create_file_writer(f"{root}/logs")).as_default():
    for step in range(25):
        tf.summary.write("loss", 1.0, step)
writer.flush()
[events] = tf.io.gfile.glob(f"{root}/logs/*")
assert [event.step for event in tf.compat.v1.train.summary_iterator(events)][1:] == list(range(25))

for mode in "wa":
    with tf.io.gfile.GFile(f"{root}/é.txt", mode) as file:
        file.write("line\\n")
tf.io.gfile.copy(f"{root}/é.txt", sys.argv[2])
tf.io.gfile.rename(f"{root}/é.txt", f"{root}/moved.txt")
assert tf.io.gfile.GFile(f"{root}/moved.txt").readlines() == open(sys.argv[2]).readlines() == ["line\\n"] * 2
assert sum(len(files) for _, _, files in tf.io.gfile.walk(f"{root}/data")) == 4
tf.io.gfile.rmtree(f"{root}/data")
"""


@on("minio", "sftp", "openssh")
@one_server_each
def test_tensorflows_own_work(store, tmp_path):
    in_tensorflow(store, WORK, tmp_path / "copy", sanitized=store.kind == "minio")
    assert names(store.root) == ["logs", "moved.txt", "run", "saved"]
    assert [name for name in names(store.url("run")) if "data" not in name] == [
        "checkpoint",
        "ckpt-3.index",
        "ckpt-4.index",
    ]
    assert tensor_io.load_variable(store.url("run"), "model/w/.ATTRIBUTES/VARIABLE_VALUE").tolist() == [5, 6]


def test_registering(tmp_path):
    code = """
        import pytest, tensorflow as tf
        import filesystems
        from filesystems import errors
        from filesystems.integrations import tensorflow as plugin
        from tests.support.internals import MemoryBackend

        assert plugin.register(["s3"]) == plugin.register("s3://") == ["s3"]
        assert "sftp" not in tf.io.gfile.get_registered_schemes()
        served = plugin.register()
        assert {"s3", "az", "sftp", "hf", "memory", "https"} <= set(served) and not {"", "file", "ram"} & set(served)
        assert plugin.register() == served and set(served) <= set(tf.io.gfile.get_registered_schemes())
        for scheme, error in [("ram", "already"), ("unheard", "neither"), ("my-fs", "only letters")]:
            with pytest.raises(errors.OpError, match=error):
                plugin.register([scheme])

        class Faulty(MemoryBackend):
            def stat(self, path):
                raise errors.error_for_code(int(path[1:]), "as asked") if path[1:].isdecimal() else KeyError(path)

        filesystems.register("mine", Faulty("memory", "", {}))
        assert "mine" in plugin.register()
        for code in range(1, 17):
            with pytest.raises(tf.errors.OpError, match=f"stat mine://{code}: ") as raised:
                tf.io.gfile.stat(f"mine://{code}")
            assert raised.value.error_code == code
        with pytest.raises(tf.errors.UnknownError, match="KeyError"):
            tf.io.gfile.stat("mine://bug")
    """
    python(code, cwd=tmp_path, env=settings())


@on("s3")
@pytest.mark.parametrize(("status", "error"), [(403, "PermissionDeniedError"), (503, "UnavailableError")])
@pytest.mark.turns("status", along_with="error")
def test_a_stores_failure_comes_out_of_tf_data(store, status, error):
    store.fill({"f": bytes(100)})
    store.proxy(attempts=2).fault = lambda method, url: status
    done = in_tensorflow(store, "list(tf.data.TFRecordDataset(root + '/f'))", check=False)
    assert error in done.stderr.splitlines()[-1] and store.url("f") in done.stderr.splitlines()[-1]


LEFT_OPEN = """
import atexit, asyncio, gc, fsspec.asyn
atexit.register(lambda: tf.io.write_file(root + "/at-exit", "saved"))
gc.disable()
tf.io.TFRecordWriter(root + "/dropped", "GZIP").write(b"a")
assert list(tf.data.TFRecordDataset(root + "/dropped", "GZIP").as_numpy_iterator()) == [b"a"]

cycle = [tf.io.TFRecordWriter(root + "/collected", "GZIP")]
cycle[0].write(b"b")
cycle.append(cycle)
del cycle
async def collect():
    gc.collect()
asyncio.run_coroutine_threadsafe(collect(), fsspec.asyn.get_loop()).result(30)

forgotten = tf.io.TFRecordWriter(root + "/forgotten", "GZIP")
forgotten.write(b"c")
"""


@on("minio", "sftp")
@pytest.mark.turns("store")
def test_writers_that_nobody_closes(store, tmp_path):
    assert "the end of forgotten is lost" in in_tensorflow(store, LEFT_OPEN).stderr
    gfile.copy(store.url("collected"), tmp_path / "f")
    assert list(tf.data.TFRecordDataset(str(tmp_path / "f"), "GZIP").as_numpy_iterator()) == [b"b"]
    assert read(store.url("at-exit")) == b"saved"


READING = """
import os, time
def live_iterator():
    files = tf.data.Dataset.from_tensor_slices([root + "/records"] * 8).repeat()
    each = lambda name: tf.data.TFRecordDataset(name, buffer_size=4096)
    iterator = iter(files.interleave(each, cycle_length=8, num_parallel_calls=8).batch(50).prefetch(10_000))
    next(iterator)
    return iterator
iterator = live_iterator()
log = tf.io.gfile.GFile(root + "/log", "w")
log.write("never closed")
"""
ENDINGS = {
    "exit": "",
    "fork": """
from filesystems import gfile
for round in range(10):
    if not os.fork():
        os._exit(tf.io.gfile.stat(root + "/records").length != gfile.stat(root + "/records").length)
    assert os.wait()[1] == 0
    next(iterator)
""",
    # Even with no plugin, TensorFlow swallows or crashes on a KeyboardInterrupt that is raised inside its `next`.
    "interrupt in tf.data": """
signals = []
signal.signal(signal.SIGINT, lambda *_: signals.append(1))
print(flush=True)
for _ in iterator:
    if signals:
        raise KeyboardInterrupt
""",
    "interrupt in our code": "print(flush=True)\nwhile True: tf.io.gfile.GFile(root + '/records', 'rb').read()",
}


@on("minio")
@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize("repeat", range(int(os.environ.get("TENSORENV_REPEATS", 2))))
@pytest.mark.turns("repeat")
def test_with_a_live_iterator_nothing_hangs_or_crashes(store, tmp_path, ending, repeat):
    with tf.io.TFRecordWriter(str(tmp_path / "records")) as writer:
        for _ in range(5000):
            writer.write(bytes(2000))
    gfile.copy(tmp_path / "records", store.url("records"))
    default = "import signal; signal.signal(signal.SIGINT, signal.default_int_handler)\n"
    command = [sys.executable, "-c", default + store.setup_code + START + READING + ENDINGS[ending], store.root]
    with subprocess.Popen(command, env=settings(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as job:
        try:
            if is_interrupted := bool(job.stdout.readline()):
                with pytest.raises(subprocess.TimeoutExpired):
                    job.wait(0.2)
                job.send_signal(signal.SIGINT)
            said = job.communicate(timeout=60)[1]
        finally:
            job.kill()
    assert job.returncode == (-signal.SIGINT if is_interrupted else 0), said
    assert "Exception ignored" not in said and read(store.url("log")) == b"never closed"


def test_a_program_prints_the_same_linked_against_either(tmp_path):
    headers = ("-DWITH_TENSORFLOWS_HEADERS", f"-I{tf.sysconfig.get_include()}")
    theirs = (*tf.sysconfig.get_link_flags(), f"-Wl,-rpath,{tf.sysconfig.get_lib()},--allow-shlib-undefined")
    options = {"cwd": tmp_path, "env": environment(TMPDIR=str(tmp_path))}
    wanted = run(native.compiled(native.SOURCES / "tour.c", *headers, *theirs), errors="replace", **options)
    for flags in (headers, ()):
        assert native.run_linked(native.SOURCES / "tour.c", flags=flags, **options).splitlines() == wanted.splitlines()


def test_our_header_goes_beside_theirs_and_takes_their_strings(tmp_path):
    (tmp_path / "a.cc").write_text("""
        #include "tensorflow/c/c_api_experimental.h"
        #include "tensorflow/c/env.h"
        #include <tensorenv.h>
        int main() {
            TF_TString texts[2] = {};
            TF_TString_Copy(texts, "short", 5);
            TF_TString_Copy(texts + 1, "long enough to be on the heap", 29);
            TF_Tensor *tensor = TF_NewTensor(TF_STRING, (const int64_t[]){2}, 1, texts, sizeof texts, nullptr, nullptr);
            TF_Status *status = TF_NewStatus();
            TF_CheckpointWriter *writer = TF_NewCheckpointWriter("c", status);
            TF_CheckpointWriterAddTensor(writer, "texts", tensor, status);
            TF_CheckpointWriterFinish(writer, status);
            TF_Tensor *back = TF_CheckpointReaderGetTensor(TF_NewCheckpointReader("c", status), "texts", status);
            TF_TString *found = (TF_TString *)TF_TensorData(back);
            return strcmp(TF_TString_GetDataPointer(found + 1), TF_StringGetDataPointer(texts + 1));
        }
    """)
    settings = {"cwd": tmp_path, "env": environment(ASAN_OPTIONS="detect_leaks=0"), "compiler": "c++"}
    native.run_linked(tmp_path / "a.cc", flags=("-isystem", tf.sysconfig.get_include()), **settings)
    assert tf.train.load_variable(str(tmp_path / "c"), "texts").tolist() == [b"short", b"long enough to be on the heap"]


def test_both_work_from_a_wheel_outside_the_checkout(tmp_path):
    """The new environment borrows TensorFlow from this one."""
    run(sys.executable, "-m", "venv", "--without-pip", home := tmp_path / "venv")
    run(sys.executable, "-m", "uv", "build", "--wheel", "--out-dir", tmp_path, ROOT)
    run(sys.executable, "-m", "uv", "pip", "install", "--python", home, "--no-deps", *tmp_path.glob("*-none-any.whl"))
    [site] = home.glob("lib/*/site-packages")
    (site / "borrowed.pth").write_text(tf.sysconfig.get_lib().removesuffix("tensorflow"))
    outside = {"cwd": tmp_path, "env": environment(PYTHONPATH="", XDG_CACHE_HOME=str(tmp_path / "cache"))}
    code = START + "tf.io.write_file(root, 'text'); print(plugin.__file__, plugin.gfile.GFile(root).read())"
    assert run(home / "bin/python", "-c", code, "memory://d/f", **outside).split() == [
        str(site / "filesystems/integrations/tensorflow.py"),
        "text",
    ]
    run(
        "sh",
        "-c",
        f"cc {ROOT}/examples/log_and_checkpoint.c $({home}/bin/tensorenv c-config --cflags --libs)",
        **outside,
    )
    assert run(tmp_path / "a.out", "run", cwd=tmp_path, env={}).endswith("weights equal: yes\n")

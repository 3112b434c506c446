"""Other libraries' checkpoints of several files are one thing to cp, mv, rm, du, sync and cached."""

import json
import os
import threading

import gguf
import numpy as np
import onnx
import pytest
import safetensors.numpy
import tensorflow as tf
import torch
import torch.distributed.checkpoint as dcp

import filesystems
import tensor_io
from filesystems import errors
from tests.support.command import error_line, in_this_process, report
from tests.support.helpers import contents, copy_tree, flip_bit, names, read, write
from tests.support.internals import cache, copying, layouts, locate
from tests.support.mirrors import MIRROR, after_each_failure, visible
from tests.support.stores import on

pytestmark = [pytest.mark.usefixtures("own_cache"), pytest.mark.filterwarnings("ignore:torch.distributed is")]


def weights(value):
    return {name: np.full((32, 32), value, np.float32) for name in "ab"}


def save_onnx(directory, value, name="model.onnx", **options):
    tensors = [onnx.numpy_helper.from_array(array, key) for key, array in weights(value).items()]
    model = onnx.helper.make_model(onnx.helper.make_graph([], "graph", [], [], tensors), doc_string=str(value))
    onnx.save(model, directory / name, save_as_external_data=True, **(options or {"location": "w.bin"}))


def save_gguf(directory, value):
    writer = gguf.GGUFWriter(directory / "m.gguf", "llama", split_max_tensors=1)
    for name, array in weights(value).items():
        writer.add_tensor(name, array)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def set_of(index, shard, save=safetensors.numpy.save_file):
    def save_set(directory, value):
        homes = {name: shard.format(number) for number, name in enumerate("ab", 1)}
        for name, array in weights(value).items():
            save({name: array}, directory / homes[name])
        write(directory / index, json.dumps({"metadata": {}, "weight_map": homes}).encode())

    return save_set


def as_torch(arrays):
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def save_dcp(directory, value):
    dcp.save(as_torch(weights(value)), storage_writer=dcp.FileSystemWriter(directory, thread_count=2))


def save_keras(directory, value):
    import keras

    layers = [
        keras.layers.Dense(32, use_bias=False, kernel_initializer=keras.initializers.Constant(value)) for _ in "ab"
    ]
    try:
        keras.Sequential([keras.Input((32,)), *layers]).save_weights(directory / "m.weights.json", max_shard_size=5e-6)
    except TypeError:
        pytest.skip("this Keras writes no shards")


VARIANT = "model.safetensors.index.fp16.json"
SETS = {
    "onnx": ("model.onnx", save_onnx),
    "onnx, a file each": ("model.onnx", lambda *given: save_onnx(*given, all_tensors_to_one_file=False)),
    "gguf": ("m-00001-of-00002.gguf", save_gguf),
    "variant": ("model.fp16.safetensors", set_of(VARIANT, "model.fp16-0000{}-of-00002.safetensors")),
    "late variant": ("model.fp16.safetensors", set_of(VARIANT, "model-0000{}-of-00002.fp16.safetensors")),
    "torch": (
        "pytorch_model.bin",
        set_of(
            "pytorch_model.bin.index.json",
            "pytorch_model-0000{}-of-00002.bin",
            lambda arrays, path: torch.save(as_torch(arrays), path),
        ),
    ),
    "dcp": (".metadata", save_dcp),
    "keras": ("m.weights.json", save_keras),
}
each_set = pytest.mark.parametrize("kind", SETS)


def saved(directory, kind, value):
    directory.mkdir()
    SETS[kind][1](directory, value)
    return SETS[kind][0]


def value_of(path):
    """The one value that all its weights have."""
    with tensor_io.open(path) as checkpoint:
        arrays = [np.asarray(checkpoint[name]) for name in checkpoint if np.shape(checkpoint[name]) == (32, 32)]
    assert len(arrays) == 2
    [value] = np.unique(arrays)
    return value


@on("local", "minio")
@each_set
def test_one_name_stands_for_all_its_files(store, tmp_path, kind):
    name = saved(tmp_path / "d", kind, 1)
    files = contents(tmp_path / "d")
    copy_tree(tmp_path / "d", store.url("a"))
    store.fill({"a/other": b"stays"})
    [size] = report("du", store.url(f"a/{name}"))
    assert (size["files"], size["nbytes"]) == (len(files), sum(map(len, files.values())))
    assert value_of(filesystems.cached(store.url(f"a/{name}"))) == 1
    in_this_process("cp", store.url(f"a/{name}"), store.url("b") + "/")
    if kind != "dcp":  # whose name is its directory's
        tensor_io.copy(store.url(f"b/{name}"), store.url("b"), overwrite=True)
    assert value_of(store.url(f"b/{name}")) == 1 and contents(store.url("b")) == files
    in_this_process("mv", store.url(f"a/{name}"), store.url("c") + "/")
    assert value_of(store.url(f"c/{name}")) == 1
    assert "the same" in error_line("mv", "-f", store.url(f"c/{name}"), store.url("c"))
    in_this_process("rm", store.url(f"b/{name}"))
    in_this_process("rm", store.url("c/*"))
    assert contents(store.root) == {"a/other": b"stays"}


@pytest.mark.parametrize("kind", [kind for kind in SETS if kind != "gguf"])
@pytest.mark.parametrize("failure", ["disk, power cut", "bucket, kill"])
@pytest.mark.turns("failure")
def test_a_failed_sync_leaves_old_or_new(tmp_path, kind, failure):
    old, new = tmp_path / "old", tmp_path / "new"
    name, _ = saved(old, kind, 1), saved(new, kind, 2)
    seen = set()
    for _ in after_each_failure(old, lambda: filesystems.sync(new, MIRROR), failure):
        seen.add(value_of(f"{MIRROR}/{name}"))
        filesystems.sync(new, MIRROR)
        assert visible(MIRROR) == contents(new)
    assert seen == {1, 2}


def once_begun(act):
    """As `progress`."""
    waiting = [act]
    lock = threading.Lock()

    def progress(done, total):
        with lock:
            if done and waiting:
                waiting.pop()()

    return progress


@pytest.fixture
def in_one_thread(monkeypatch):
    monkeypatch.setattr(filesystems.internal.parallel, "for_each", lambda work, items, _: list(map(work, items)))


@on("local", "minio")
@pytest.mark.parametrize("kind", ["onnx, a file each", "variant", "torch", "dcp"])
@pytest.mark.parametrize("way", ["copy", "cp -r"])
@pytest.mark.usefixtures("in_one_thread")
def test_a_source_that_is_replaced_under_a_copy_arrives_whole(store, tmp_path, kind, way):
    name, _ = saved(tmp_path / "old", kind, 1), saved(tmp_path / "new", kind, 2)
    filesystems.sync(tmp_path / "old", store.url("live"))
    replace = once_begun(lambda: filesystems.sync(tmp_path / "new", store.url("live")))
    if way == "copy" and kind != "dcp":
        tensor_io.copy(store.url(f"live/{name}"), f"{tmp_path}/out/", progress=replace)
    else:
        copying.copy_tree(locate(store.url("live")), locate(tmp_path / "out"), False, replace)
    assert contents(tmp_path / "out") == contents(tmp_path / "new")


def test_the_copy_of_a_live_run_names_a_step_that_it_has(tmp_path):
    manager = tensor_io.CheckpointManager(tmp_path / "run")
    manager.save(1, weights(1))
    go_on = once_begun(lambda: manager.save(2, weights(2)))
    copying.copy_tree(locate(tmp_path / "run"), locate(tmp_path / "out"), False, go_on)
    assert value_of(tf.train.latest_checkpoint(tmp_path / "out")) == value_of(tmp_path / "out") == 1


@on("memory", "minio")
def test_a_forced_copy_keeps_the_shards_that_a_second_index_lists(store, tmp_path):
    (top := tmp_path / "d").mkdir()
    for value in (1, 2):
        for index in ("model.safetensors.index.json", "alias.safetensors.index.json"):
            set_of(index, "model-0000{}-of-00002.safetensors")(top, value)
        in_this_process("cp", "-rf", top, store.root + "/")
        assert contents(store.url("d")) == contents(top)


def test_a_reader_notices_a_replacement_that_leaves_the_same_index(tmp_path):
    homes = {f"w{number}": f"model-{number:05d}-of-00200.safetensors" for number in range(1, 201)}
    for value in (1, 2):
        (top := tmp_path / str(value)).mkdir()
        for name, file in homes.items():
            safetensors.numpy.save_file({name: np.full(4, value)}, top / file)
        write(top / "model.safetensors.index.json", json.dumps({"metadata": {}, "weight_map": homes}).encode())
    with tensor_io.open(tmp_path / "1") as checkpoint:
        filesystems.sync(tmp_path / "2", tmp_path / "1")
        with pytest.raises(errors.AbortedError):
            dict(checkpoint.items())


@pytest.mark.parametrize("flags", [[], ["-f"]])
@pytest.mark.parametrize("kind", ["variant", "late variant"])
@pytest.mark.filterwarnings("ignore:.*left .model-0000")  # shards that are not named after their set
def test_a_variant_is_copied_beside_itself(tmp_path, kind, flags):
    name = saved(top := tmp_path / "d", kind, 1)
    before = contents(top)
    in_this_process("cp", *flags, top / name, top / "best.safetensors")
    assert before.items() < contents(top).items()
    assert "another directory" in error_line("mv", top / name, top / "old.safetensors")
    tensor_io.remove(top / name)
    assert value_of(top / "best.safetensors") == 1


@pytest.mark.parametrize("pattern", ["d/*.safetensors", "*/model.fp16.safetensors", "d/model.fp16*"])
def test_a_pattern_matches_a_variant_by_its_name(tmp_path, pattern):
    saved(tmp_path / "d", "variant", 1)
    before = contents(tmp_path / "d")
    in_this_process("mv", tmp_path / pattern, f"{tmp_path}/out/")
    assert (contents(tmp_path / "out"), names(tmp_path / "d")) == (before, [])


@pytest.mark.parametrize("name", ["step", "other", "step/"])
def test_a_dcp_directory_is_copied_to_the_place_that_is_named(tmp_path, name):
    saved(tmp_path / "step", "dcp", 1)
    tensor_io.copy(tmp_path / "step", f"{tmp_path}/backup/{name}")
    assert names(tmp_path / "backup") == [name.strip("/")]
    assert contents(tmp_path / "backup" / name) == contents(tmp_path / "step")


def test_an_index_under_its_checkpoints_name_removes_nothing(tmp_path):
    tensor_io.save(tmp_path / "c", weights(1))
    before = contents(tmp_path)
    in_this_process("cp", "-f", tmp_path / "c.index", tmp_path / "c", code=2)
    assert (contents(tmp_path), value_of(tmp_path / "c")) == (before, 1)


def load_dcp(directory):
    dcp.load(state := as_torch(weights(0)), checkpoint_id=directory)
    return state["b"].numpy()


OWN_READERS = {
    "onnx": (save_onnx, lambda top: onnx.numpy_helper.to_array(onnx.load(top / "model.onnx").graph.initializer[1])),
    "dcp": (save_dcp, load_dcp),
    "bundle": (
        lambda top, value: tensor_io.save(top / "c", weights(value), max_shard_size=5000),
        lambda top: tf.train.load_checkpoint(str(top / "c")).get_tensor("b"),
    ),
}


@pytest.mark.parametrize(
    ("kind", "command"), [*((kind, "sync") for kind in OWN_READERS), ("onnx", "cp"), ("dcp", "cp")]
)
def test_its_own_library_reads_it_at_every_instant(tmp_path, monkeypatch, kind, command):
    save, load = OWN_READERS[kind]
    source, target, seen = tmp_path / "new/m", tmp_path / "old/m", []
    for value, top in enumerate((target, source), 1):
        top.mkdir(parents=True)
        save(top, value)
    before = names(target)

    def replace_and_read(*paths, replace=os.replace):
        replace(*paths)
        seen.append((set(load(target).flat), names(target) != before))

    with monkeypatch.context() as patch:
        patch.setattr(filesystems.internal.parallel, "for_each", lambda work, items, _: list(map(work, items)))
        patch.setattr(os, "replace", replace_and_read)
        in_this_process(*(["sync", source, target] if command == "sync" else ["cp", "-rf", source, target.parent]))
    assert seen[0][0] == {1} and ({2}, True) in seen and all(len(values) == 1 for values, _ in seen)
    assert contents(target) == contents(source)


@pytest.mark.parametrize("kind", ["onnx", "gguf", "late variant", "torch", "dcp", "keras"])
def test_a_damaged_source_never_replaces_an_intact_copy(tmp_path, kind):
    old, new = tmp_path / "old", tmp_path / "new"
    saved(old, kind, 1), saved(new, kind, 2)
    before, shard = contents(old), max(new.iterdir(), key=lambda file: (file.stat().st_size > 4000, file.name))
    intact, damages = read(shard), [shard.unlink, lambda: write(shard, intact[: -40 if kind == "gguf" else -10])]
    if kind in ("torch", "dcp"):
        damages.append(lambda: flip_bit(shard, intact.find(np.float32([2] * 8).tobytes())))
    for damage in damages:
        damage()
        with pytest.raises(errors.DataLossError, match=shard.name):
            filesystems.sync(new, old, delete=True)
        assert contents(old) == before
        write(shard, intact)


def save_flax(path, value):
    import flax.serialization

    extras = {"step": 70_000 * value, "rate": 0.5, "name": "x" * 40, "many": list(range(-200, 300)), "none": None}
    write(path, flax.serialization.msgpack_serialize(weights(value) | extras))


def save_hdf5(path, value, **options):
    import h5py

    with h5py.File(path, "w", **options) as file:
        file.update(weights(value))


def save_v1(path, value):
    random = np.random.default_rng(value).random(2000)  # which does not compress
    tf.raw_ops.Save(filename=str(path), tensor_names=["w"], data=[random])


def save_torch(path, value):
    torch.save(as_torch(weights(value)), path)


def save_quantized(path, value):
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_array("tokens", ["a", "bc"] * 100), writer.add_array("scores", [0.5] * 7)
    q8 = gguf.GGMLQuantizationType.Q8_0
    writer.add_tensor("a", gguf.quantize(weights(value)["a"], q8), raw_dtype=q8)
    writer.add_tensor("b", weights(value)["b"])
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("m.msgpack", save_flax),
        ("checkpoint_1", save_flax),
        ("model.ckpt-100", save_v1),
        ("best.th", save_torch),
        ("checkpoint", save_torch),
        ("latest", save_torch),
        ("llama-3.1", lambda path, value: tensor_io.save(path, weights(value), format="safetensors")),
        ("model.ckpt.best-0.93", save_v1),
        ("m.weights.h5", lambda *given: save_hdf5(*given, libver="earliest")),
        ("m.h5", lambda *given: save_hdf5(*given, userblock_size=1024)),
        ("m.hdf5", lambda *given: save_hdf5(*given, libver="latest")),
        ("m.gguf", save_quantized),
    ],
)
def test_a_cut_file_without_checksums_never_replaces_an_intact_copy(tmp_path, name, save):
    old, new = tmp_path / "old", tmp_path / "new"
    old.mkdir(), new.mkdir()
    save(old / name, 1), save(new / name, 2)
    before, intact = contents(old), read(new / name)
    for damaged in [*(intact[:size] for size in (0, 5, 20, 100, 3000, -33)), bytes(len(intact))]:
        write(new / name, damaged)
        with pytest.raises(errors.DataLossError, match=name):
            filesystems.sync(new, old)
        assert contents(old) == before
    write(new / name, intact)
    filesystems.sync(new, old)
    assert contents(old) == {name: intact}


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("epoch={}-loss=0.{}.ckpt", save_torch),
        ("checkpoint_{}/checkpoint", save_torch),
        ("checkpoint-{}/model.safetensors", lambda path, value: safetensors.numpy.save_file(weights(value), path)),
        ("step-{}/rank-00000000-of-00000001.pth", save_torch),
        ("ckpt-{}.weights.h5", save_hdf5),
        ("epoch_{:05}.weights.h5", save_hdf5),
        ("state_{}.msgpack", save_flax),
        ("checkpoint_{}", save_flax),
    ],
)
def test_another_trainers_last_intact_step_outlives_a_damaged_successor(tmp_path, name, save):
    source, mirror = tmp_path / "source", tmp_path / "mirror"
    first, second = (name.format(step, 20 - step) for step in (9, 10))
    for path, value in ((mirror / first, 1), (source / second, 2)):
        path.parent.mkdir(parents=True)
        save(path, value)
    write(source / second, (intact := read(source / second))[:3000])
    for _ in range(2):  # the second time, the damaged one is there already
        with pytest.raises(errors.DataLossError, match="damaged"):
            filesystems.sync(source, mirror, delete=True)
        assert value_of(mirror / first) == 1
    write(source / second, intact)
    filesystems.sync(source, mirror, delete=True)
    assert contents(mirror) == {second: intact}


@pytest.mark.parametrize(
    "name",
    [
        "step{step}/rank{line}.npz",
        "step-{step}/rank-{line}.npz",
        "s{line}/e={step}.npz",
        "r{line}-{step}.npz",
        "m-{step}-{line}-of-2.npz",
    ],
)
@pytest.mark.parametrize("others_step", [9, 10])
def test_neither_another_rank_nor_a_file_time_hides_a_damaged_successor(tmp_path, name, others_step):
    source, mirror = tmp_path / "source", tmp_path / "mirror"
    for top, step, line in [(mirror, 9, 0), (mirror, 9, 1), (source, 10, 0), (source, others_step, 1), (source, 2, 0)]:
        (path := top / name.format(step=step, line=line)).parent.mkdir(parents=True, exist_ok=True)
        np.savez(path, **weights(step))
    os.truncate(damaged := source / name.format(step=10, line=0), 3000)
    os.utime(damaged, (1, 1))
    with pytest.raises(errors.DataLossError, match="damaged"):
        filesystems.sync(source, mirror, delete=True)
    assert value_of(mirror / name.format(step=9, line=0)) == 9


def export_scaling(top, value):
    model = tf.Module()
    model.w = tf.Variable(tf.fill([1000], float(value)))
    model.run = tf.function(lambda: value * model.w[0], input_signature=[])
    tf.saved_model.save(model, str(top))


def save_configured(top, value):
    top.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(weights(value), top / "model.safetensors")
    save_torch(top / "optimizer.pt", value)
    write(top / "config.json", b'{"size": %d}' % value)


@pytest.mark.parametrize(
    ("save", "cut"),
    [(export_scaling, "variables/variables.data-00000-of-00001"), (save_configured, "model.safetensors")],
)
def test_kept_weights_keep_the_rest_of_their_model(tmp_path, save, cut):
    source, mirror = tmp_path / "source", tmp_path / "mirror"
    save(mirror / "model", 1), save(source / "model", 2)
    before, intact = contents(mirror / "model"), read(source / "model" / cut)
    write(source / "model" / cut, intact[:3000]), write(source / "log.txt", b"new")
    with pytest.raises(errors.DataLossError, match="damaged"):
        filesystems.sync(source, mirror)
    assert (contents(mirror / "model"), read(mirror / "log.txt")) == (before, b"new")
    write(source / "model" / cut, intact)
    filesystems.sync(source, mirror)
    assert contents(mirror) == contents(source)


@pytest.mark.parametrize("damaged", ["whole", "split"])
def test_a_gguf_whole_and_split_are_one_model(tmp_path, damaged):
    saved(tmp_path / "split", "gguf", 1), (tmp_path / "whole").mkdir()
    save_quantized(tmp_path / "whole/m.gguf", 1)
    os.truncate(max((tmp_path / damaged).iterdir()), 100)
    before = contents(mirror := tmp_path / ("split" if damaged == "whole" else "whole"))
    with pytest.raises(errors.DataLossError):
        filesystems.sync(tmp_path / damaged, mirror, delete=True)
    assert before.items() <= contents(mirror).items()


@pytest.mark.parametrize("content", [b"", b"\x92\x81\xa1a\x01\x02", b"\x81\xa1a\x02\x81\xa1"])
def test_msgpack_that_is_not_flaxs_is_any_file(tmp_path, content):
    for side, data in (("source", content), ("mirror", b"\x81\xa1a\x01")):
        (tmp_path / side).mkdir()
        write(tmp_path / side / "log.msgpack", data)
    filesystems.sync(tmp_path / "source", tmp_path / "mirror")
    assert read(tmp_path / "mirror/log.msgpack") == content


@pytest.mark.parametrize("command", ["cp", "mv"])
def test_a_keras_set_keeps_the_name_by_which_keras_finds_its_shards(tmp_path, command):
    name = saved(tmp_path / "a", "keras", 1)
    before = contents(tmp_path)
    for directory in "ab":
        assert "give a directory" in error_line(command, tmp_path / "a" / name, tmp_path / directory / "x.weights.json")
    assert contents(tmp_path) == before


def two_models_of_one_data_file(directory, value):
    saved(directory, "onnx", value)
    write(directory / "twin.onnx", read(directory / "model.onnx"))


def test_an_onnx_model_that_has_lost_its_graph_stays_in_the_mirror(tmp_path):
    two_models_of_one_data_file(source := tmp_path / "source", 1)
    filesystems.sync(source, mirror := tmp_path / "mirror")
    (source / "twin.onnx").unlink()
    assert filesystems.sync(source, mirror, delete=True).deleted == ["twin.onnx"]
    (source / "model.onnx").unlink()
    with pytest.raises(errors.DataLossError, match=r"model\.onnx is missing"):
        filesystems.sync(source, mirror, delete=True)
    assert value_of(mirror / "model.onnx") == 1


def test_data_that_two_models_share(tmp_path):
    old, new = tmp_path / "old", tmp_path / "new"
    two_models_of_one_data_file(old, 1), two_models_of_one_data_file(new, 2)
    for _ in after_each_failure(old, lambda: filesystems.sync(new, MIRROR), "bucket, kill"):
        for name in ("model.onnx", "twin.onnx"):
            with tensor_io.open(f"{MIRROR}/{name}") as model:
                assert int(model.metadata["doc_string"]) == value_of(f"{MIRROR}/{name}")
    in_this_process("mv", new / "*", tmp_path / "moved")
    assert (names(new), names(tmp_path / "moved")) == ([], names(old))
    assert "left 'w.bin'" in in_this_process("rm", old / "twin.onnx").stderr
    in_this_process("mv", old / "model.onnx", old / "renamed.onnx")
    assert names(old) == ["renamed.onnx", "w.bin"] and value_of(old / "renamed.onnx") == 1


def test_the_parts_of_a_gguf_are_renamed_together(tmp_path):
    first = tmp_path / "d" / saved(tmp_path / "d", "gguf", 1)
    inode = first.stat().st_ino
    assert "first of 2 parts" in error_line("mv", first, tmp_path / "d/one.gguf")
    in_this_process("mv", first, new := tmp_path / "d/new-00001-of-00002.gguf")
    assert names(tmp_path / "d") == [new.name, "new-00002-of-00002.gguf"] and new.stat().st_ino == inode


@on("minio")
def test_cached_takes_any_part_and_reads_a_large_model_from_its_copy(store, tmp_path, monkeypatch):
    for kind in ("gguf", "onnx"):
        saved(tmp_path / kind, kind, 1)
        copy_tree(tmp_path / kind, store.root)
    assert value_of(filesystems.cached(store.url("m-00002-of-00002.gguf"))) == 1
    monkeypatch.setattr(cache, "_LARGEST_READ_IN_PLACE", 0)
    proxy = store.proxy()
    filesystems.cached(store.url("model.onnx"))
    proxy.requests.clear()
    assert value_of(filesystems.cached(store.url("model.onnx"))) == 1
    assert {request.method for request in proxy.requests} == {"HEAD"}


@pytest.mark.parametrize("command", ["cp", "mv"])
def test_two_files_never_get_one_name(tmp_path, command):
    a, b = (tmp_path / side / saved(tmp_path / side, "onnx", value) for value, side in enumerate("ab"))
    b = b.rename(b.with_name("other.onnx"))
    write(tmp_path / "w.bin", b"plain")
    before = contents(tmp_path)
    for other in (b, tmp_path / "w.bin"):
        assert "the same name" in error_line(command, "-f", a, other, tmp_path / "out")
    assert "its own files" in error_line(command, "-f", a, tmp_path / "out/w.bin")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("kind", ["torch", "variant"])
def test_a_set_is_never_hidden_by_an_older_file_of_its_name(tmp_path, kind):
    name = saved(tmp_path / "new", kind, 2)
    (old := tmp_path / "old/new").mkdir(parents=True)
    torch.save(as_torch(weights(1)), old / name) if kind == "torch" else tensor_io.save(old / name, weights(1))
    before = contents(tmp_path)
    for command in (["cp"], ["cp", "-f"], ["mv"], ["mv", "-f"]):
        assert name in error_line(*command, tmp_path / "new" / name, old)
    assert "would hide" in error_line("cp", "-rf", tmp_path / "new", old.parent)
    assert "would hide" in error_line("sync", tmp_path / "new", old)
    assert contents(tmp_path) == before
    filesystems.sync(tmp_path / "new", old, delete=True)
    assert value_of(old / name) == 2


@pytest.mark.parametrize("kind", ["onnx", "variant", "torch"])
def test_no_move_goes_onto_links_to_its_own_files(tmp_path, kind):
    name = saved(top := tmp_path / "a", kind, 1)
    (served := tmp_path / "served").mkdir()
    for file in top.iterdir():
        (served / file.name).symlink_to(file)
    assert "the same file" in error_line("mv", "-f", top / name, served)
    assert value_of(top / name) == 1


@pytest.mark.parametrize("command", ["cp", "mv"])
@pytest.mark.parametrize("kind", ["onnx", "variant", "torch"])
def test_a_set_replaces_links_and_not_what_they_lead_to(tmp_path, kind, command):
    name, _ = saved(old := tmp_path / "v1", kind, 1), saved(tmp_path / "v2", kind, 2)
    (served := tmp_path / "served").mkdir()
    for file in old.iterdir():
        (served / file.name).symlink_to(file)
    before = contents(old)
    in_this_process(command, "-f", tmp_path / "v2" / name, served)
    assert value_of(served / name) == 2 and contents(old) == before


def test_a_step_that_moves_onto_a_link_replaces_the_link(tmp_path):
    run = tensor_io.CheckpointManager(tmp_path / "run", format="safetensors")
    run.save(1, weights(1)), run.save(2, weights(2))
    (best := tmp_path / "best.safetensors").symlink_to(first := tmp_path / "run/ckpt-1.safetensors")
    in_this_process("mv", "-f", tmp_path / "run/ckpt-2.safetensors", best)
    assert (value_of(first), value_of(best)) == (1, 2)


def test_no_copy_changes_the_data_of_a_model_that_stays(tmp_path):
    old, new = (tmp_path / side / saved(tmp_path / side, "onnx", value) for value, side in enumerate("ab"))
    for command in ("cp", "mv"):
        assert "model.onnx needs" in error_line(command, "-f", new, old.with_name("v2.onnx"))
    assert "another directory" in error_line("cp", old, old.with_name("backup.onnx"))
    write(backup := old.with_name("backup.onnx"), read(old))
    assert "backup.onnx needs" in error_line("cp", "-f", new, old)
    assert "backup.onnx needs" in error_line("sync", new.parent, old.parent)
    new.unlink()
    with pytest.raises(errors.DataLossError, match="onnx is missing"):
        filesystems.sync(new.parent, old.parent)
    assert value_of(old) == value_of(backup) == 0


def test_a_set_leaves_the_shards_that_a_second_index_lists(tmp_path):
    name = saved(tmp_path / "d", "torch", 1)
    write(tmp_path / "d/backup.bin.index.json", read(tmp_path / f"d/{name}.index.json"))
    in_this_process("rm", tmp_path / "d" / name)
    assert value_of(tmp_path / "d/backup.bin") == 1


def test_shared_data_goes_with_its_last_owner_and_each_model_is_read_once(tmp_path, monkeypatch):
    model = read(tmp_path / "d" / saved(tmp_path / "d", "onnx", 1))
    for number in range(20):
        write(tmp_path / f"d/{number}.onnx", model)
    reads, listed = [], layouts.onnx.listed
    monkeypatch.setattr(layouts.onnx, "listed", lambda *given: reads.append(1) or listed(*given))
    in_this_process("mv", tmp_path / "d/1*.onnx", tmp_path / "e")
    assert len(reads) == 21 and value_of(tmp_path / "d/2.onnx") == value_of(tmp_path / "e/1.onnx") == 1
    in_this_process("rm", tmp_path / "*/*.onnx")
    assert contents(tmp_path) == {}


@pytest.mark.parametrize("name", ["m.pt", "m.pth.tar", "pytorch_model-00001-of-00002.bin"])
def test_what_is_no_longer_a_torch_file_never_replaces_one(tmp_path, name):
    saved(new := tmp_path / "new", "torch", 1)
    torch.save(as_torch(weights(1)), new / name)
    filesystems.sync(new, tmp_path / "old")
    intact = read(new / name)
    for damaged in (bytes(len(intact)), intact[:200]):
        write(new / name, damaged)
        with pytest.raises(errors.DataLossError, match=name):
            filesystems.sync(new, tmp_path / "old")
        assert read(tmp_path / "old" / name) == intact
    torch.save(as_torch(weights(2)), new / name, _use_new_zipfile_serialization=False)
    assert filesystems.sync(new, tmp_path / "old").copied == [name]
    write(new / name, b"")
    with pytest.raises(errors.DataLossError, match=name):
        filesystems.sync(new, tmp_path / "old")


def test_the_next_copy_clears_up_after_one_that_left_a_bridge(tmp_path, monkeypatch):
    def interrupt(*_, **__):
        raise KeyboardInterrupt

    (tmp_path / "old").mkdir()
    name, _ = saved(target := tmp_path / "old/d", "torch", 1), saved(tmp_path / "d", "torch", 2)
    with monkeypatch.context() as patch:
        patch.setattr(filesystems.operations.copying.transfer, "duplicate", interrupt)
        in_this_process("cp", "-rf", tmp_path / "d", target.parent, code=130)
    assert value_of(target / name) == 2 and names(target) != names(tmp_path / "d")
    in_this_process("cp", "-rf", tmp_path / "d", target.parent)
    assert contents(target) == contents(tmp_path / "d")


@pytest.mark.parametrize("command", [["cp", "-r"], ["mv"]])
def test_data_in_a_directory_that_is_selected_too_goes_once(tmp_path, command):
    (tmp_path / "source/data").mkdir(parents=True)
    save_onnx(tmp_path / "source", 1, location="data/w.bin")
    in_this_process(*command, tmp_path / "source/*", tmp_path / "target")
    assert value_of(tmp_path / "target/model.onnx") == 1


def test_no_moved_file_changes_the_data_of_a_model(tmp_path):
    name, _ = saved(tmp_path / "d", "onnx", 1), saved(tmp_path / "other", "onnx", 2)
    assert "model.onnx needs" in error_line("mv", "-f", tmp_path / "other/w.bin", tmp_path / "d")
    assert value_of(tmp_path / "d" / name) == 1

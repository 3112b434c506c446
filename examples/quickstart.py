"""Files with statuses, gfile, and a checkpoint. Usage: quickstart.py [DIRECTORY or URL]"""

import sys
import tempfile

import numpy as np

import env
import tensor_io
from filesystems import errors, gfile


def files_with_statuses(root):
    status = env.TF_NewStatus()

    def report(what):
        print(f"{what:<26}{env.TF_GetCode(status).name}  {env.TF_Message(status)}")

    env.TF_RecursivelyCreateDir(f"{root}/logs", status)
    for open_file, line in [(env.TF_NewWritableFile, b"hello\n"), (env.TF_NewAppendableFile, b"again\n")]:
        handle = open_file(f"{root}/log.tmp", status)
        env.TF_AppendWritableFile(handle, line, len(line), status)
        env.TF_CloseWritableFile(handle, status)
        report(f"write {line!r}")
    env.TF_RenameFile(f"{root}/log.tmp", f"{root}/logs", status)
    report("rename onto a directory")
    env.TF_RenameFile(f"{root}/log.tmp", f"{root}/logs/log.txt", status)
    report("rename")

    with gfile.GFile(f"{root}/logs/log.txt") as file:
        print(f"{'gfile reads':<26}{file.readlines()}")

    for what in ("delete", "delete again"):
        env.TF_DeleteFile(f"{root}/logs/log.txt", status)
        report(what)


def checkpoint(root):
    random = np.random.default_rng(0)
    model = {name: {"kernel": random.random((64, 32), "f"), "bias": np.zeros(32, "f")} for name in ("dense", "head")}
    tensor_io.save(f"{root}/model", {"model": model, "step": 100})

    with tensor_io.open(f"{root}/model") as ckpt:
        print(f"\n{ckpt}")
        for name in ckpt:
            print(f"  {name:<20}{ckpt.info(name).dtype} {list(ckpt.info(name).shape)}")

    restored = tensor_io.load(f"{root}/model")
    same = np.array_equal(restored["model"]["head"]["kernel"], model["head"]["kernel"])
    print(f"restored step {restored['step']}; weights equal: {same}")

    with gfile.GFile(f"{root}/model.data-00000-of-00001", "r+b") as file:
        file.write(b"oops")
    try:
        tensor_io.load(f"{root}/model")
    except errors.DataLossError as error:
        print(f"after damaging the file: {error}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        root = f"{sys.argv[1] if sys.argv[1:] else scratch}/quickstart"
        files_with_statuses(root)
        checkpoint(root)

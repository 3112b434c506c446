"""Replays what was recorded from env.h and tf_status.h."""

import dataclasses
import os
import sys
import time

import pytest

import env
from tests.support import recorded
from tests.support.stores import WRITABLE, on, one_object_store

CASES = recorded.load_cases("env_cases.json")
# The one deviation: the link goes, and what it points to stays.
CASES["TF_DeleteRecursively/link-to-directory"] |= {
    "calls": [
        {
            "call": "TF_DeleteRecursively",
            "args": ["{root}/box"],
            "result": {"undeleted_file_count": 0, "undeleted_dir_count": 0},
        }
    ],
    "final": {"d/sub/y.txt": "yy", "d/x.txt": "x"},
}
if sys.platform == "win32":
    CASES["library/symbols"]["calls"][0]["args"] = ["ucrtbase.dll"]


def drain(stream):
    strings = list(iter(lambda: env.TF_StringStreamNext(stream), None))
    env.TF_StringStreamDone(stream)
    return sorted(strings)


class Replay:
    def __init__(self):
        self.status = env.TF_NewStatus()
        self.received = []

    def without_a_status_to_check(self, name, args):
        call = getattr(env, name)
        match name:
            case "TF_GetLocalTempDirectories":
                return [path.replace(os.sep, "/") for path in drain(call())]
            case "TF_GetTempFileName":
                directory, file = os.path.split(path := call(*args))
                created = os.path.isfile(path)
                os.remove(path)
                return {
                    "directory": directory.replace(os.sep, "/"),
                    "from_first_dot": "".join(file.partition(".")[1:]),
                    "file_created": created,
                }
            case "TF_NowSeconds" | "TF_NowMicros" | "TF_NowNanos":
                return {"ticks_per_second": int(float(f"{call() / time.time():.0e}"))}
            case "TF_DefaultThreadOptions":
                return dataclasses.asdict(call())
            case "TF_StartThread":
                return call(env.TF_DefaultThreadOptions(), args[0], self.received.append, args[1])
            case "TF_JoinThread":
                call(*args)
                return {"work_func_received": self.received}
            case "TF_ForEachPayload":
                call(self.status, lambda key, value, capture: capture.update({key: value}), found := {})
                return found
            case "TF_GetCode":
                return call(self.status).name
            case "TF_Message" | "TF_SetStatus" | "TF_SetPayload" | "TF_SetStatusFromIOError":
                return call(self.status, *args)
        return NotImplemented


def as_recorded(name, result):
    match name:
        case "TF_DeleteRecursively":
            return dict(zip(("undeleted_file_count", "undeleted_dir_count"), result, strict=True))
        case "TF_FileStat":
            return {"is_directory": True} if result.is_directory else {"is_directory": False, "length": result.length}
        case "TF_GetChildren":
            return drain(result)
    return {"is_null": result is None}


def replay(store, case):
    recorded.build(store, case["tree"])
    url, handles, state = recorded.substitution(store), {}, Replay()
    for call in case["calls"]:
        name = call["call"]
        args = [
            handles[arg["handle"]] if isinstance(arg, dict) and "handle" in arg else recorded.decode(arg, url)
            for arg in call.get("args", [])
        ]
        result = shown = state.without_a_status_to_check(name, args)
        if result is NotImplemented:
            result = getattr(env, name)(*args, state.status)
            assert env.TF_GetCode(state.status).name == call.get("error", "OK"), (call, state.status)
            shown = "result" in call and as_recorded(name, result)
        assert "result" not in call or shown == recorded.decode(call["result"], url), call
        handles[call.get("as")] = result
    handles.clear()
    recorded.assert_tree(store, case["final"])


@on("local")
@pytest.mark.parametrize("name", recorded.names_on_disk(CASES))
def test_local(store, name, monkeypatch):
    monkeypatch.chdir(store.disk)
    for variable in ("TEST_TMPDIR", "TMPDIR", "TMP"):
        monkeypatch.delenv(variable, raising=False)
    for variable, value in CASES[name].get("environ", {}).items():
        monkeypatch.setenv(variable, recorded.substitution(store)(value))
    replay(store, CASES[name])


@on(*WRITABLE[1:])
@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case["portable"] and name.startswith("TF_")])
@one_object_store
def test_portable(store, name):
    replay(store, CASES[name])

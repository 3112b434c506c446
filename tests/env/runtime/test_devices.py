import concurrent.futures
import threading
import time

import numpy as np
import pytest

import env
from filesystems import errors
from tensor_io.distributed import MemoryStore
from tests.support.c_calls import Several, fails, ok, values_of
from tests.support.eager import (
    PARALLEL,
    all_reduce,
    as_handle,
    call,
    checked,
    gradients,
    listed,
    new_context,
    pack,
    run,
    run_all,
    shape_of,
    traced,
    unpacked,
    variable,
    watching,
)
from tests.support.helpers import environment, names, python

CPU = "/job:localhost/replica:0/task:0/device:CPU:"
LOGGING = PARALLEL.replace("CUSTOM", "LOGGING")


def device_of(x):
    return ok(env.TFE_TensorHandleDeviceName, x)


class Logging:
    """A device as a user would write one: it notes what it is asked, and has the CPU do it."""

    def __init__(self, ctx, name=LOGGING, **more):
        self.ctx, self.name, self.log = ctx, name, []
        self.struct = env.TFE_CustomDevice(self.copy_to, self.copy_from, self.execute, self.log.append, **more)
        checked(env.TFE_RegisterCustomDevice, ctx, self.struct, name, "deleted")

    def wrap(self, x):
        methods = env.TFE_CustomDeviceTensorHandleMethods(
            env.TFE_TensorHandleNumDims, env.TFE_TensorHandleDim, lambda data: self.log.append("freed")
        )
        return ok(env.TFE_NewCustomDeviceTensorHandle, self.ctx, self.name, env.TFE_TensorHandleDataType(x), x, methods)

    def unwrap(self, x):
        return ok(env.TFE_TensorHandleDevicePointer, x) if device_of(x) == self.name else x

    def copy_to(self, ctx, x, status, info):
        return self.wrap(x)

    def copy_from(self, ctx, x, target, status, info):
        self.log.append(f"to {target.removeprefix(CPU)}")
        return self.unwrap(x)

    def execute(self, op, status, info):
        self.log.append(name := env.TFE_OpGetName(op, status))
        inner = env.TFE_NewOp(env.TFE_OpGetContext(op, status), name, status)
        env.TFE_OpAddAttrs(inner, env.TFE_OpGetAttrs(op))
        for index in range(env.TFE_OpGetFlatInputCount(op, status)):
            env.TFE_OpAddInput(inner, self.unwrap(env.TFE_OpGetFlatInput(op, index, status)), status)
        return list(map(self.wrap, env.TFE_Execute(inner, status) or ()))

    def asked(self):
        events = [each for each in self.log if each != "freed"]
        self.log.clear()
        return events


def test_logical_cpus():
    ctx = new_context()
    held = variable(ctx, 1.0, device="cpu:10")
    assert device_of(run(ctx, "ReadVariableOp", held, dtype=env.TF_DOUBLE, device="CPU:2")) == CPU + "10"
    assert device_of(ok(env.TFE_TensorHandleCopyToDevice, as_handle(1), ctx, "/device:CPU:2")) == CPU + "2"
    devices = ok(env.TFE_ContextListDevices, ctx)
    found = [ok(env.TF_DeviceListName, devices, n) for n in range(env.TF_DeviceListCount(devices))]
    assert (found, ok(env.TF_DeviceListType, devices, 0)) == ([CPU + n for n in ("0", "2", "10")], "CPU")
    fails(env.TF_INVALID_ARGUMENT, env.TF_DeviceListName, devices, 3)
    for name in ("GPU:0", "/job:worker/device:CPU:0", LOGGING, "::"):
        fails(env.TF_INVALID_ARGUMENT, env.TFE_TensorHandleCopyToDevice, held, ctx, name)


def test_placement():
    device = Logging(ctx := new_context())
    there = ok(env.TFE_TensorHandleCopyToDevice, as_handle([1.0, 2.0]), ctx, "LOGGING:0")
    assert (shape_of(there), env.TFE_IsCustomDevice(ctx, LOGGING)) == ([2], True)
    assert device_of(run(ctx, "Neg", 1.0)) == CPU + "0" and device.asked() == []
    assert device_of(run(ctx, "Neg", 1.0, device=LOGGING)) == LOGGING and device.asked() == ["Neg"]
    assert listed([run(ctx, "AddN", Several([[1.0, 1.0], there]))]) == [[2, 3]] and device.asked() == ["AddN", "to 0"]
    assert device_of(run(ctx, "Neg", there, device="CPU:1")) == CPU + "1" and device.asked() == ["to 1"]

    held_there, held_here = variable(ctx, there, device=LOGGING), variable(ctx, 0.0)
    device.asked()
    run(ctx, "ReadVariableOp", held_there, dtype=env.TF_DOUBLE, device="CPU:0")
    run_all(ctx, "AssignVariableOp", held_here, there)
    assert device.asked() == ["ReadVariableOp", "to 0"]

    with pytest.raises(errors.InvalidArgumentError, match="on different custom devices"):
        run(ctx, "Mul", there, Logging(ctx, PARALLEL).wrap(as_handle(1.0)))
    with pytest.raises(errors.InvalidArgumentError, match="do not broadcast"):
        run(ctx, "Mul", there, [1.0, 2.0, 3.0])


def test_a_device_may_choose_its_operations_and_pack():
    def pin(op, status):
        return env.TFE_OpGetName(op, status) == "Exp"

    ctx = new_context()
    device = Logging(ctx, shall_pin_to_this_device=pin, pack=lambda ctx, xs, count, status, info: xs[count - 1])
    there = device.wrap(as_handle(1.0))
    assert [device_of(run(ctx, "Exp", there, device="CPU")), device_of(run(ctx, "Neg", there))] == [LOGGING, CPU + "0"]
    assert listed([ok(env.TFE_CreatePackedTensorHandle, ctx, [there, as_handle(5.0)], 2)]) == [5]
    for handles in ([as_handle(1.0)], [Logging(ctx, PARALLEL).wrap(there)]):
        fails(env.TF_UNIMPLEMENTED, env.TFE_CreatePackedTensorHandle, ctx, handles, 1)


def test_the_lives_of_a_device_and_its_tensors():
    device = Logging(ctx := new_context())
    shared = ok(env.TFE_TensorHandleCopySharingTensor, there := device.wrap(as_handle(1.0)))
    env.TFE_DeleteTensorHandle(there)
    assert device.log == []
    env.TFE_DeleteTensorHandle(shared)
    for code, name in [(env.TF_ALREADY_EXISTS, LOGGING), (env.TF_ALREADY_EXISTS, CPU + "0"), (3, "CUSTOM:0")]:
        fails(code, env.TFE_RegisterCustomDevice, ctx, device.struct, name, "refused")
    device.struct.version = 3
    fails(env.TF_INVALID_ARGUMENT, env.TFE_RegisterCustomDevice, ctx, device.struct, PARALLEL, "refused")
    env.TFE_DeleteContext(watching(ctx)[1])
    env.TFE_DeleteContext(ctx)
    assert device.log == ["freed", *["refused"] * 4, "deleted"]


def test_parallel_tensors():
    ctx = new_context(2)
    x = run(ctx, "Mul", pack(ctx, [[1.0, 2.0]], [[3.0, 4.0], [5.0, 6.0]]), 2.0)
    assert (shape_of(x), unpacked(x)) == ([-1, 2], [[[2, 4]], [[6, 8], [10, 12]]])
    assert list(map(device_of, ok(env.TFE_ParallelDeviceUnpack, x))) == [CPU + "0", CPU + "1"]
    assert shape_of(pack(ctx, 1.0, [1.0])) is None
    assert unpacked(ok(env.TFE_TensorHandleCopyToDevice, as_handle(7), ctx, PARALLEL)) == [7, 7]
    assert "unpack" in fails(env.TF_UNIMPLEMENTED, env.TFE_TensorHandleResolve, x)
    fails(env.TF_INVALID_ARGUMENT, env.TFE_TensorHandleNumElements, x)
    fails(env.TF_INVALID_ARGUMENT, env.TFE_ParallelDeviceUnpack, as_handle(1))
    for values in ([1.0], [1.0, 1], [x, x]):
        fails(env.TF_INVALID_ARGUMENT, env.TFE_ParallelDevicePack, ctx, PARALLEL, list(map(as_handle, values)))


def test_gradients_and_variables_on_components_of_different_shapes():
    ctx = new_context(2)
    tape, taped = watching(ctx, weight := variable(ctx, 2.0, device=PARALLEL))
    y = run(taped, "Mul", run(taped, "ReadVariableOp", weight, dtype=env.TF_DOUBLE), pack(ctx, [1.0, 3.0], [8.0]))
    [slope] = gradients(tape, ctx, [run(taped, "Mean", y, [0])], [weight])
    run_all(ctx, "AssignAddVariableOp", weight, slope)
    assert unpacked(run(ctx, "ReadVariableOp", weight, dtype=env.TF_DOUBLE)) == [4, 10]


def test_one_variable_is_neither_changed_by_all_components_nor_through_a_read():
    held = variable(ctx := new_context(2), [1.0])
    with pytest.raises(errors.InvalidArgumentError, match="would change one variable"):
        run_all(ctx, "AssignAddVariableOp", held, [1.0], device=PARALLEL)
    fails(env.TF_INVALID_ARGUMENT, env.TFE_TensorHandleCopyToDevice, held, ctx, PARALLEL)
    assert not values_of(run(ctx, "ReadVariableOp", held, dtype=env.TF_DOUBLE)).flags.writeable


def test_a_function_and_a_pack_under_a_tape():
    tape, taped = watching(ctx := new_context(2), half := as_handle(1.0), persistent=True)
    x = pack(taped, half, 3.0)
    y = call(taped, traced("f", lambda c, x: [run(c, "Mul", x, all_reduce(c, 1.0, 2))], (env.TF_DOUBLE, [])), x)
    assert unpacked(*gradients(tape, ctx, y, [x])) == [2, 2]
    with pytest.raises(errors.NotFoundError, match="packing has no gradient"):
        gradients(tape, ctx, y, [half])


def test_components_run_at_once_and_may_be_custom_devices():
    meeting = threading.Barrier(3, timeout=60)
    ok(env.TFE_RegisterOp, "Meet", [], [], lambda: [np.int32(meeting.wait())])
    device = Logging(ctx := new_context(2))
    ok(env.TFE_RegisterParallelDevice, ctx, outer := PARALLEL[:-1] + "1", [PARALLEL, LOGGING])
    inner, logged = ok(env.TFE_ParallelDeviceUnpack, run(ctx, "Meet", device=outer))
    assert sorted([*unpacked(inner), *listed([logged])]) == [0, 1, 2] and device.asked()[0] == "Meet"


@pytest.mark.parametrize(
    ("merge_op", "final_op", "wanted"),
    [
        ("Add", "Id", [6, -7]),
        ("Add", "Div", [2, -2]),
        ("Mul", "Id", [6, -8]),
        ("Min", "Id", [1, -4]),
        ("Max", "Id", [3, -1]),
    ],
)
def test_collectives_between_components(merge_op, final_op, wanted):
    x = pack(ctx := new_context(3), [1, -1], [2, -2], [3, -4])
    for _ in range(5):
        assert unpacked(all_reduce(ctx, x, 3, merge_op, final_op)) == [wanted] * 3


def test_the_rounding_does_not_depend_on_who_comes_first():
    ctx = new_context(3)
    orders = [(1e16, 1.0, -1e16), (1e16, -1e16, 1.0), (1.0, -1e16, 1e16)]
    assert len({each for order in orders for each in unpacked(all_reduce(ctx, pack(ctx, *order), 3))}) == 1


def test_members_that_are_missing_or_disagree():
    x = pack(ctx := new_context(2), [1.0], [2.0])
    with pytest.raises(errors.DeadlineExceededError, match="not all 3 members"):
        all_reduce(ctx, x, 3, timeout_seconds=0.1)
    with pytest.raises(errors.InvalidArgumentError, match=r"disagree: .*\[1\].* and .*\[2\]"):
        all_reduce(ctx, pack(ctx, [1.0], [2.0, 3.0]), 2)
    with pytest.raises(errors.InvalidArgumentError, match="'merge_op' cannot be b'Sub'"):
        all_reduce(ctx, x, 2, "Sub")
    assert unpacked(all_reduce(ctx, x, 2)) == [[3], [3]]


def test_one_components_failure_cancels_the_rest():
    """Or this would wait for an hour."""

    def body(trace, x):
        return [all_reduce(trace, run(trace, "Reshape", x, [2]), 2, timeout_seconds=3600)]

    ctx, function = new_context(2), traced("f", body, (env.TF_DOUBLE, None))
    for values in (([1.0, 2.0], [3.0]), ([3.0], [1.0, 2.0])):
        with pytest.raises(errors.InvalidArgumentError, match="Reshape"):
            call(ctx, function, pack(ctx, *values))
    assert unpacked(*call(ctx, function, pack(ctx, [1.0, 2.0], [3.0, 4.0]))) == [[4, 6]] * 2


def sharing(store):
    env.TFE_ContextOptionsSetKeyValueStore(options := env.TFE_NewContextOptions(), store)
    return ok(env.TFE_NewContext, options)


@pytest.mark.parametrize("seat", [0, 1])
def test_what_a_dead_member_left_gives_a_deadline_and_then_is_gone(seat):
    (store := MemoryStore()).insert(f"collective/group 1, instance 1/seat {seat}", b"dead")
    with pytest.raises(errors.DeadlineExceededError):
        all_reduce(sharing(store), 1.0, 2, timeout_seconds=0.1)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert listed(pool.map(lambda x: all_reduce(sharing(store), x, 2), [1.0, 2.0])) == [3, 3]


def test_members_meet_after_one_has_given_up():
    store, failed = MemoryStore(), threading.Event()

    def member(number):
        if number == 1:
            time.sleep(0.05)
            with pytest.raises(errors.DeadlineExceededError):
                all_reduce(sharing(store), 100, 3, timeout_seconds=0.2)
            failed.set()
        elif number == 2:
            failed.wait()
        return all_reduce(sharing(store), number, 3)

    with concurrent.futures.ThreadPoolExecutor(3) as pool:
        assert listed(pool.map(member, range(3))) == [3, 3, 3]


MEMBER = """
import sys, env
from tests.support.eager import *
env.TFE_ContextOptionsSetKeyValueStore(options := env.TFE_NewContextOptions(), sys.argv[1])
ctx, first = checked(env.TFE_NewContext, options), int(sys.argv[2])
checked(env.TFE_RegisterParallelDevice, ctx, PARALLEL, ["CPU:0", "CPU:1"])
print([unpacked(all_reduce(ctx, pack(ctx, first * step, (first + 1) * step), 4)) for step in range(20)])
"""


def test_two_processes_of_two_components(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        outputs = list(pool.map(lambda first: python(MEMBER, tmp_path, first, env=environment()).stdout, [1, 3]))
    assert outputs == [f"{[[10 * step] * 2 for step in range(20)]}\n"] * 2 and names(tmp_path) == []

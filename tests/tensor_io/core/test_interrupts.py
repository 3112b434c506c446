"""After Ctrl-C nothing goes on working, and nothing stays locked."""

import fcntl
import itertools
import os
import signal
import sys
import threading
import time

import pytest

import tensor_io
from tests.support.checkpoints import state_at
from tests.support.internals import parallel


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
def test_a_real_lock_is_free_though_the_traceback_is_kept(tmp_path):
    tensor_io.save(tmp_path / "warm-up/c", state_at(1))
    kept = []
    for moment in itertools.count(0, 3):
        calls = itertools.count()

        def interrupt(frame, event, argument, calls=calls, moment=moment):
            if next(calls) == moment:
                raise KeyboardInterrupt

        sys.settrace(interrupt)
        try:
            tensor_io.save(tmp_path / f"{moment}/c", state_at(1), durable=False)
        except KeyboardInterrupt as error:
            kept[:] = [error]
        finally:
            sys.settrace(None)
        for path in tmp_path.glob(f"{moment}/.c.lock"):
            with open(path) as lock:
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if next(calls) <= moment:
            break
    assert moment > 300


def test_helpers_have_stopped_when_an_interrupt_comes_out():
    started, done = threading.Barrier(3), []

    def work(item):
        started.wait()
        if threading.current_thread() is not threading.main_thread():
            time.sleep(0.1)  # by when the caller is only waiting
            if item == min({0, 1, 2} - {done[0]}):
                os.kill(os.getpid(), signal.SIGUSR1)
            time.sleep(0.2)
        done.append(item)

    before = signal.signal(signal.SIGUSR1, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            parallel.for_each(work, range(3), 3)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert sorted(done) == [0, 1, 2]

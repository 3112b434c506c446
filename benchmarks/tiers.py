"""What a mirror costs the training loop, and what publishing costs against a whole save and load."""

import functools
import itertools
import statistics
import time
from pathlib import Path

import cramjam
import ml_dtypes
import numpy as np

import filesystems
import tensor_io
from tests.support import servers

from . import workloads
from .harness import FEW_ROUNDS, Figure, in_new_process, touch_memory
from .remote import delayed_minio

_HUB_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SHARES = (0.005, 0.01, 0.03, 0.1, 0.3)
_TEXT = Path(__file__).parents[1] / "LICENSE"


def _timed(work, clock=time.perf_counter):
    started = clock()
    work()
    return clock() - started


def _seconds_in_save(port, scratch):
    """The median of each kind of run. They take turns, and each waits for its last upload before the other goes on."""
    filesystems.configure("s3", **servers.s3_options(port))
    state, far = workloads.gpt2(), tensor_io.CheckpointManager(f"s3://{servers.BUCKET}/mirror", max_to_keep=2)
    found = {}
    for turn, blocking, mirror in itertools.product(range(3), (True, False), (None, far)):
        with tensor_io.CheckpointManager(f"{scratch}/{bool(mirror)}", max_to_keep=2, mirror=mirror) as run:
            run.restore(names=[])
            for step in range(6):
                seconds = _timed(
                    functools.partial(run.save, 100 * turn + 10 * blocking + step, state, blocking=blocking)
                )
                found.setdefault((blocking, bool(mirror)), []).extend([seconds] if step else [])
                time.sleep(0.5)  # training, on a device. An upload takes longer, so most saves meet one
                touch_memory()
    workloads.require_loaded(far.restore()[1], state)
    return {kind: statistics.median(times) for kind, times in found.items()}


def mirror(scratch):
    with delayed_minio() as port:
        seconds = in_new_process(_seconds_in_save, port, scratch)
    for blocking, label in ((True, "save"), (False, "background save")):
        what = f"498 MB, mirror on MinIO + 30 ms: a loop's time in a {label}"
        yield Figure(what, seconds[blocking, True], "s", None)
        yield Figure(
            "the same, against that without a mirror", seconds[blocking, True] / seconds[blocking, False], "x", 1.15
        )


def _real_steps():
    """Gives the bfloat16 weights before and after an AdamW step, for each of `_SHARES`. The rate is found by trial."""
    import torch
    import transformers

    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_pretrained(_HUB_MODEL, dtype=torch.float32)
    tokens = transformers.AutoTokenizer.from_pretrained(_HUB_MODEL)(_TEXT.read_text(), return_tensors="pt").input_ids
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0)

    def step(rate):
        optimizer.param_groups[0]["lr"] = rate
        batch = tokens[:, int(torch.randint(tokens.shape[1] - 32, ())) :][:, :32]
        model(batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return {name: each.detach().bfloat16().view(torch.uint16).numpy() for name, each in model.named_parameters()}

    rate = 1e-4  # which also moves the master weights off the values that bfloat16 has
    for _ in range(4):
        after = step(rate)
    for wanted in _SHARES:
        for _ in range(12):
            before, after = after, step(rate)
            share = sum((before[n] != after[n]).sum() for n in after) / sum(each.size for each in after.values())
            if 0.97 < share / wanted < 1.05:
                break
            rate *= wanted / share
        yield share, before, after


def _random_steps():
    before = _bfloat16_model(40)
    for share in _SHARES:
        yield share, before, _moved({name: each.copy() for name, each in before.items()}, share, seed=0)


def _bfloat16_model(tensors=None):
    """The shapes of GPT-2 twice over, and so 498 MB, as bit patterns."""
    random, shapes = np.random.default_rng(0), [each.shape for each in workloads.gpt2().values()] * 2
    made = (random.standard_normal(shape, np.float32) * np.float32(0.02) for shape in shapes[:tensors])
    return {f"layer{n}": each.astype(ml_dtypes.bfloat16).view("u2") for n, each in enumerate(made)}


def _moved(state, share, seed):
    """Moves that share of the values: most by one unit in their last place, and ever fewer by more."""
    random = np.random.default_rng(seed)
    for bits in (each.reshape(-1) for each in state.values()):
        where = np.cumsum(random.geometric(share, int(bits.size * share * 1.2) + 9)) - 1
        where = where[where < bits.size]
        bits[where] += (random.geometric(0.6, len(where)) * random.choice([-1, 1], len(where))).astype("u2")
    return state


def _sizes(steps, scratch):
    found = []
    for share, before, after in steps():
        with tensor_io.Publisher(url := f"{scratch}/{steps.__name__}{share}") as publisher:
            publisher.publish(0, before)
            publisher.publish(1, after)
        xor = sum(len(cramjam.zstd.compress((before[name] ^ after[name]).tobytes(), level=1)) for name in after)
        patch = sum(file.stat().st_size for file in Path(url).glob("ckpt-1.*"))
        found.append((share, patch / xor, patch / sum(each.nbytes for each in after.values())))
        served = {name: each.copy() for name, each in before.items()}
        follower = tensor_io.Follower(url, into=served)
        assert [follower.poll(0), follower.poll()] == [0, 1]
        workloads.require_loaded(served, after)
    return found


def patch_sizes(scratch):
    for label, steps in (("SmolLM2 under AdamW", _real_steps), ("random changes", _random_steps)):
        for wanted, (share, of_xor, of_model) in zip(_SHARES, in_new_process(_sizes, steps, scratch), strict=True):
            what = f"{label}, {share:.2%} of the values changed: a patch"
            yield Figure(f"{what}, against XOR with zstd 1", of_xor, "x", 0.6)
            yield Figure(f"{what}, of the model's bytes", 100 * of_model, "%", 0.8 if wanted == 0.01 else None)


def _publishing(url, options):
    """Medians of the seconds, on the clock and of the CPU, that each part takes. The whole way is timed beside them."""
    filesystems.configure("s3", **options)
    model, times = _bfloat16_model(), {}
    served, loaded = ({name: each.copy() for name, each in model.items()} for _ in range(2))
    follower = tensor_io.Follower(f"{url}/weights", into=served)

    def measure(name, work):
        started = time.process_time()
        times.setdefault(name, []).append(_timed(work))
        times.setdefault(f"{name}, CPU", []).append(time.process_time() - started)

    def publish_and_follow(step):
        publisher.publish(step, model)
        while follower.poll() != step:
            time.sleep(0.002)

    with tensor_io.Publisher(f"{url}/weights", full_every=1000) as publisher:
        for step in range(0, 2 * FEW_ROUNDS + 2, 2):
            _moved(model, 0.01, step)
            measure("publish", lambda step=step: (publisher.publish(step, model), publisher.wait()))
            measure("poll", follower.poll)
            _moved(model, 0.01, step + 1)
            measure("both", functools.partial(publish_and_follow, step + 1))
            publisher.wait()
            workloads.require_loaded(served, model)
            path = f"{url}/whole-{step}"
            measure("whole", lambda path=path: (tensor_io.save(path, model), tensor_io.load(path, into=loaded)))
            tensor_io.remove(path)
    return {name: statistics.median(found[1:]) for name, found in times.items()}


def publishing(scratch):
    label, local = "498 MB of bfloat16, 1% changed", in_new_process(_publishing, scratch, {})
    yield Figure(f"{label}: a publisher's CPU seconds, for each GB", local["publish, CPU"] / 0.498, "s", 1.0)
    yield Figure(f"{label}: a follower's CPU seconds, for each GB", local["poll, CPU"] / 0.498, "s", 0.4)
    with delayed_minio() as port:
        remote = in_new_process(_publishing, f"s3://{servers.BUCKET}", servers.s3_options(port))
    yield Figure(f"{label}, MinIO + 30 ms: from `publish` to a follower's new weights", remote["both"], "s", None)
    yield Figure("the same, against a whole save and load", remote["both"] / remote["whole"], "x", 0.3)

"""The states that are saved and loaded."""

import numpy as np


def gpt2():
    """148 tensors, 498 MB."""
    width = 768
    shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    layer = {
        "ln_1": (width,),
        "attn.c_attn": (width, 3 * width),
        "attn.c_proj": (width, width),
        "ln_2": (width,),
        "mlp.c_fc": (width, 4 * width),
        "mlp.c_proj": (4 * width, width),
    }
    for name, shape in [
        *((f"h.{n}.{part}", shape) for n in range(12) for part, shape in layer.items()),
        ("ln_f", (width,)),
    ]:
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    random = np.random.default_rng(0)
    return {name: random.random(shape, np.float32) for name, shape in shapes.items()}


def many(count=20_000, size=1024):
    random = np.random.default_rng(0)
    return {f"layer_{n // 10}.weight_{n % 10}": random.random(size // 4, np.float32) for n in range(count)}


def require_loaded(found, state):
    assert found.keys() == state.keys()
    for name, array in state.items():
        loaded = np.asarray(found[name])
        assert loaded.flags.writeable and np.array_equal(loaded, array), name

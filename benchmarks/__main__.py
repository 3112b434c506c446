"""Usage: python -m benchmarks [SUITE ...]. Writes results.md and chart.png to build/bench."""

import argparse
import os
import tempfile
import time
from pathlib import Path

from . import (
    checkpoints,
    files,
    gpu,
    memory,
    models,
    plugin,
    pytorch_files,
    remote,
    report,
    runs,
    runtime,
    sharded,
    tiers,
    training,
)

SUITES = {
    suite.__name__: suite
    for suite in (
        checkpoints.large,
        checkpoints.small,
        checkpoints.pause,
        training.training,
        training.training_minio,
        gpu.gpu,
        pytorch_files.pytorch,
        remote.minio,
        remote.https,
        remote.azurite,
        remote.gil,
        remote.round_trips,
        remote.small_files,
        runs.long_run,
        runs.dedupe,
        tiers.mirror,
        tiers.patch_sizes,
        tiers.publishing,
        models.models,
        plugin.tf_data,
        sharded.torch_ranks,
        sharded.one_pass,
        runtime.eager,
        files.gfile,
        files.startup,
        memory.memory,
        memory.growth,
        sharded.writers,
        sharded.coordination,
    )
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=", ".join(SUITES))
    chosen = parser.parse_args().suites or SUITES
    if unknown := set(chosen) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()!r}, only {', '.join(SUITES)}")
    os.environ.update(TF_CPP_MIN_LOG_LEVEL="3", JAX_PLATFORMS="cpu")
    (out := Path("build/bench").absolute()).mkdir(parents=True, exist_ok=True)
    results, sections = [], []
    for name in chosen:
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir=out) as scratch:  # /tmp may be memory, where a sync is free
            found = list(SUITES[name](scratch))
        results += found
        sections.append(report.section(name, found, time.monotonic() - started))
        print(sections[-1], flush=True)
    (out / "results.md").write_text("\n".join(sections))
    report.chart(results, out / "chart.png")

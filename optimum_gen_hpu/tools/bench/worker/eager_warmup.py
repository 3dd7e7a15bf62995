"""Times `Engine.warmup()` in eager mode. Each round has a new process, which has compiled nothing yet."""

import json
import os
import subprocess
import sys
import time

import optimum_gen_hpu
from optimum_gen_hpu.runtime import recipe_cache
from optimum_gen_hpu.tools.bench.spec import Measurement

from .contender import Contender, Measure

_ROWS = 2
_LENGTH = 256


def eager_warmup(contender: Contender, layers: int) -> Measure:
    command = [sys.executable, "-m", __name__, contender.device, str(layers)]
    # With recipes on disk, only the first round would compile.
    dropped = ("PT_HPU_LAZY_MODE", recipe_cache.VARIABLE)
    environment = {name: value for name, value in os.environ.items() if name not in dropped}

    def measure() -> Measurement:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        if done.returncode:
            raise RuntimeError(f"the process that warms up ended with status {done.returncode}")
        return dict(json.loads(done.stdout))

    return measure


def _time_warmup(device: str, layers: int) -> Measurement:
    runtime = optimum_gen_hpu.init(device, mode="eager")
    from .random_model import random_llama

    # This pays for dynamo's imports. Its sizes all differ, so nothing that it compiles serves again.
    other = random_llama(runtime.device, layers=1, positions=32, vocab_size=64, width=16)
    params = optimum_gen_hpu.SamplingParams(max_tokens=3)
    optimum_gen_hpu.Engine(other, max_batch_size=1).generate([[1, 2, 3]], params)

    model = random_llama(runtime.device, layers, positions=_LENGTH, vocab_size=1024)
    engine = optimum_gen_hpu.Engine(model, max_batch_size=_ROWS)
    started = time.perf_counter()
    engine.warmup(progress=False)
    return {"s": time.perf_counter() - started, "graphs": engine.stats.graphs_held}


if __name__ == "__main__":
    # Libraries print, so the result gets the real stdout to itself.
    with os.fdopen(os.dup(1), "w") as reply:
        os.dup2(2, 1)
        json.dump(_time_warmup(sys.argv[1], int(sys.argv[2])), reply)

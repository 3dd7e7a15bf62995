"""Starting processes under torchrun, on loopback."""

import os
import pickle
import socket
import subprocess
import sys
from pathlib import Path

import cloudpickle

ROOT = Path(__file__).parents[2]
PATIENCE_S = 900  # only so that ranks that wait for each other fail a test instead of hanging it


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def torchrun(processes, *words, port=None, node=0, nodes=1):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc_per_node", processes]
    launcher += ["--nnodes", nodes, "--node_rank", node]
    launcher += ["--master_addr", "127.0.0.1", "--master_port", port or free_port()]
    return list(map(str, (*launcher, *words)))


def environment(**variables):
    """The processes are free to choose their mode."""
    inherited = {name: value for name, value in os.environ.items() if name != "PT_HPU_LAZY_MODE"}
    return inherited | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"} | variables


def launch(processes, *words):
    options = {"env": environment(), "cwd": ROOT, "timeout": PATIENCE_S}
    return subprocess.run(torchrun(processes, *words), capture_output=True, text=True, **options)


def on_ranks(processes, mode, folder, jobs):
    """Each rank calls each of the named `jobs` in turn. Returns, by name, what each rank got."""
    (folder / "jobs").write_bytes(cloudpickle.dumps(jobs))
    done = launch(processes, "-m", __name__, mode, folder)
    assert done.returncode == 0, done.stderr[-6000:]
    results = [pickle.loads((folder / f"results-{rank}").read_bytes()) for rank in range(processes)]
    return {name: [result[name] for result in results] for name in jobs}


def _work(mode, folder):
    import optimum_gen_hpu

    optimum_gen_hpu.init("cpu", mode)
    jobs = pickle.loads((folder / "jobs").read_bytes())
    results = {name: job() for name, job in jobs.items()}
    (folder / f"results-{os.environ['RANK']}").write_bytes(pickle.dumps(results))


if __name__ == "__main__":
    _work(sys.argv[1], Path(sys.argv[2]))

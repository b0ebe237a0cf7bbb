"""Boosting across Dask workers. The libraries listen on every interface, so this runs in a namespace."""

import fcntl
import socket
import struct
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

UNSHARE_COMMAND = ["unshare", "--map-root-user", "--net"]
SET_INTERFACE_FLAGS = 0x8914
INTERFACE_UP = 1


@pytest.mark.slow
def test_boosting_distributes_fold_that_exceeds_worker_memory(tmp_path):
    if subprocess.run(" ".join([*UNSHARE_COMMAND, "true"]), shell=True, capture_output=True).returncode:
        pytest.skip("needs a network namespace")
    command = [*UNSHARE_COMMAND, sys.executable, "-m", "models.test_distributed", tmp_path]
    process = subprocess.run(
        command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=200
    )
    assert process.returncode == 0, process.stderr[-3000:]


def run_on_small_workers(output_directory):
    import distributed

    import podium
    from support import COSTLY_OPERATORS, make_customer_task, start_dask_cluster

    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))
    with ExitStack() as stack:
        address, _ = start_dask_cluster(stack, output_directory, "--memory-limit", "50kB")
        client = stack.enter_context(distributed.Client(address))
        for model, target, metric, min_score in (
            ("lightgbm", "tier", "accuracy", 0.55),
            ("xgboost", "bought", "auc", 0.9),
        ):
            keys = {"models": model, "trials": 1, "folds": 2, "exclude": COSTLY_OPERATORS}
            with distributed.get_task_stream(client) as stream:
                result = podium.run(
                    make_customer_task(target, metric, **keys), 300, output_directory / model, cluster=address
                )
            assert result.validation_score > min_score
            assert not any("_work" in str(task["key"]) for task in stream.data)
            assert len({task["worker"] for task in stream.data}) == 2


if __name__ == "__main__":
    run_on_small_workers(Path(sys.argv[1]))

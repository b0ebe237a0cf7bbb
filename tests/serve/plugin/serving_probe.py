"""A plugin whose step blocks, fails or sleeps as each row's `order` specifies, and reports batch sizes."""

import json
import os
import time
from pathlib import Path

import numpy as np

import podium
from podium.steps import Step
from podium_serve.observability.observers import RequestObserver


@podium.hookimpl
def podium_steps():
    return {"probe": Probe}


@podium.hookimpl
def podium_observers():
    return {"failing": FailingObserver, "gated": GatedObserver}


class FailingObserver(RequestObserver):
    def observe_requests(self, records):
        raise RuntimeError(f"cannot observe {records}")


class GatedObserver(RequestObserver):
    """Blocks while the file $PROBE_GATE exists, and then appends each record to $PROBE_GATE.jsonl."""

    def observe_requests(self, records):
        gate = Path(os.environ["PROBE_GATE"])
        while gate.exists():
            time.sleep(0.02)
        with gate.with_suffix(".jsonl").open("a") as file:
            for record in records:
                print(json.dumps([record.request_id, record.transport, record.code]), file=file)


def add_arrays(x, extra):
    return x + extra


class Probe(Step):
    """Adds the sum of the list `extra` and the length of the list `tags` to `x`. Outputs the batch size."""

    name = "probe"
    reads = frozenset({"x", "order", "extra", "tags"})

    def __init__(self, compiled=False, broken=False):
        self.state = {"compiled": compiled, "broken": broken}
        self.add_arrays = add_arrays
        if compiled:
            import numba

            self.add_arrays = numba.njit(cache=True)(add_arrays)

    def prepare(self, rows):
        orders = set(rows["order"])
        if "crash" in orders or self.state["broken"]:
            raise RuntimeError(f"cannot prepare colour= {rows['colour']}")
        if "reject" in orders:
            raise podium.InputError("Column 'order' must not be 'reject'.")
        for gate_path in filter(os.path.isabs, orders):
            Path(f"{gate_path}.reached").touch()
            while Path(gate_path).exists():
                time.sleep(0.005)
        time.sleep(0.001 * (rows["order"] == "slow").sum())
        extra = np.zeros(len(rows["x"]))
        extra += [values.sum() for values in rows["extra"]] if "extra" in rows else 0
        extra += [len("".join(tags)) for tags in rows["tags"]] if "tags" in rows else 0
        return rows | {"x": self.add_arrays(rows["x"], extra)}

    def decode(self, rows, prepared, outputs):
        row_count = len(rows["x"])
        kernels = len(getattr(self.add_arrays, "signatures", ()))
        diagnostics = {
            "batch": np.full(row_count, row_count),
            "kernels": np.full(row_count, kernels),
            "label": rows["colour"],
        }
        return outputs | diagnostics

    def save(self, folder):
        (folder / "state.json").write_text(json.dumps(self.state))

    @classmethod
    def load(cls, folder, version):
        return cls(**json.loads((folder / "state.json").read_text()))

"""getML's side of history.py, which runs it in the peer's interpreter and in an empty network namespace."""

import fcntl
import json
import socket
import struct
import sys
import time
from pathlib import Path

import getml
import pandas as pd

SET_INTERFACE_FLAGS = 0x8914
INTERFACE_UP = 1
AGGREGATES = ["COUNT", "SUM", "AVG", "MIN", "MAX", "STDDEV", "FIRST", "LAST", "TREND", "MEDIAN"]


def load_table(directory: Path, name: str, keys: list[str]) -> getml.DataFrame:
    """Return the table `name` in `directory` as a getML frame, with `keys` as its join keys."""
    frame = pd.read_parquet(directory / f"{name}.parquet")
    numbers = [column for column in frame if column not in (*keys, "when")]
    roles = {"join_key": keys, "time_stamp": ["when"], "target" if name == "rows" else "numerical": numbers}
    return getml.DataFrame.from_pandas(frame, name, roles=roles)


def main(directory: Path) -> None:
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Expected only the network interface 'lo'. Run this through history.py, which isolates it.")
    with socket.socket() as control:
        fcntl.ioctl(control, SET_INTERFACE_FLAGS, struct.pack("16sH22x", b"lo", INTERFACE_UP))
    getml.engine.launch(allow_push_notifications=False, launch_browser=False, home_directory=str(directory))
    getml.set_project("speed")
    joins = json.loads((directory / "joins.json").read_text())
    schema = getml.data.StarSchema(
        alias="rows", train=load_table(directory, "rows", sorted({join["key"] for join in joins}))
    )
    for join in joins:
        events = load_table(directory, join["table"], [join["key"]])
        for index, window in enumerate(join["windows"]):
            schema.join(
                events, alias=f"{join['table']}{index}", on=join["key"], time_stamps="when", memory=window
            )
    learner = getml.feature_learning.FastProp(
        aggregation=AGGREGATES, num_features=10_000, num_threads=1, loss_function="SquareLoss"
    )
    pipeline = getml.Pipeline(data_model=schema.data_model, feature_learners=[learner])
    pipeline.fit(schema.train, check=False)
    start_time = time.perf_counter()
    values = pipeline.transform(schema.train)
    (directory / "result.json").write_text(json.dumps([values.size, time.perf_counter() - start_time]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

"""Distributes a fold's rows over a Dask cluster, for a library's own distributed training."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dask.array
import distributed

from podium.arrays import Array


@dataclass(frozen=True)
class DaskCluster:
    """A connection to a Dask cluster.

    Attributes:
        client: The `distributed.Client`.
        workers: The workers' addresses.
    """

    client: Any
    workers: list[str]

    def scatter_rows(self, values: Array | None) -> Any:
        """Return `values` as a Dask array with one chunk per worker, or None for None.

        Rows are assigned round-robin, so that sorted data still gives each chunk every class.
        """
        if values is None:
            return None
        chunks = []
        for index, worker in enumerate(self.workers):
            chunk = values[index :: len(self.workers)]
            future = self.client.scatter(chunk, workers=[worker], hash=False)
            chunks.append(dask.array.from_delayed(future, chunk.shape, chunk.dtype))
        return dask.array.concatenate(chunks)


@contextmanager
def connect_cluster(address: str) -> Iterator[DaskCluster]:
    """Yield a connection to the Dask scheduler at `address`."""
    with distributed.Client(address) as client:
        yield DaskCluster(client, list(client.nthreads()))

"""Compaction: a subprocess writes a log's entries into its bundle, which the workers then reload."""

import glob
import logging
import multiprocessing
import os
import shutil
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

from filelock import FileLock, Timeout

from podium.atomic_write import get_lock_path
from podium.bundle import load
from podium.bundle.storage import GRAPH_FILENAME, replace_state
from podium.errors import InputError
from podium_serve.events.live_bundle import LiveBundle
from podium_serve.events.log import EventLog, flush_paths
from podium_serve.observability.logging import configure_json_logging, log_event, log_failure

NICENESS = 10


class Compactor:
    """Starts compactions from one worker.

    Args:
        max_age_seconds: The age of a log's oldest uncompacted entry at which it is compacted.
    """

    def __init__(self, max_age_seconds: float) -> None:
        self._max_age_seconds = max_age_seconds
        self._retry_times: dict[Path, float] = {}

    def compact_if_due(self, log: EventLog) -> None:
        """Compact `log` and wait for the result, unless it is too early or another worker is doing so."""
        if not self._is_due(log):
            return
        lock_path = log.path.with_name(f".{log.path.name}.compaction.lock")
        with suppress(Timeout), FileLock(lock_path, blocking=False):
            if not self._is_due(log):
                return
            # A process, since a thread would compete with scoring for the interpreter lock.
            process = multiprocessing.get_context("spawn").Process(
                target=_run_compaction, args=[log.directory]
            )
            process.start()
            process.join()
            if process.exitcode:
                log_event("compaction_failed", logging.ERROR, log=str(log.path), exit_code=process.exitcode)
                self._retry_times[log.path] = time.monotonic() + self._max_age_seconds

    def _is_due(self, log: EventLog) -> bool:
        if time.monotonic() < self._retry_times.get(log.path, 0):
            return False
        age = log.read_age(log.read_compacted_sequence() + 1)
        return age is not None and age >= self._max_age_seconds


def compact_log(directory: Path) -> int:
    """Write the log's entries into the bundle `directory`, and return their number.

    A kill at any point loses nothing, because the bundle and its checkpoint are replaced together.
    """
    log = EventLog(directory)
    with FileLock(get_lock_path(log.directory)):
        _delete_abandoned_copies(log.directory)
        graph_identity = _read_graph_identity(log.directory)
        live_bundle = LiveBundle(load(log.directory, threads=1), log, finish=lambda _: None)
        previous_sequence = live_bundle.sequence
        bundle = live_bundle.apply_entries()
        if live_bundle.sequence == previous_sequence:
            return 0
        log.copy_rejected(live_bundle.rejected_sequences)

        def finish_bundle(temporary_path: Path) -> None:
            log.write_checkpoint(temporary_path, live_bundle.sequence)
            flush_paths(temporary_path, *temporary_path.rglob("*"))
            # A deployment takes no lock, and must not be overwritten with the previous model's state.
            if _read_graph_identity(log.directory) != graph_identity:
                raise InputError(f"{log.directory} was replaced during its compaction.")

        replace_state(log.directory, bundle.manifest, bundle.steps, finish_bundle)
        log.record_checkpoint()
    # Workers that have not reloaded yet may still need the newer entries.
    log.prune_entries(previous_sequence)
    return live_bundle.sequence - previous_sequence


def _run_compaction(directory: Path) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    configure_json_logging()
    if sys.platform != "win32":
        os.nice(NICENESS)
    start_time = time.perf_counter()
    try:
        entry_count = compact_log(directory)
    except Exception as error:
        log_failure("compaction_error", error, directory=str(directory))
        sys.exit(1)
    seconds = round(time.perf_counter() - start_time, 3)
    log_event("compacted", directory=str(directory), entries=entry_count, seconds=seconds)


def _read_graph_identity(directory: Path) -> tuple[int, int]:
    stat = (directory / GRAPH_FILENAME).stat()
    return stat.st_ino, stat.st_ctime_ns


def _delete_abandoned_copies(directory: Path) -> None:
    """Delete the temporary directories that `write_atomically` leaves beside `directory` when killed."""
    name = glob.escape(directory.name)
    for steps in directory.parent.glob(f".{name}.{'?' * 8}/{name}/steps"):
        shutil.rmtree(steps.parents[1], ignore_errors=True)

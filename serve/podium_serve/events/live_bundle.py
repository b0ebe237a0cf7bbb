"""A loaded bundle that follows its event log."""

import logging
import threading
from collections.abc import Callable

import grpc

from podium.arrays import compute_digest
from podium.bundle import Bundle
from podium.errors import InputError
from podium.steps import Step
from podium_serve.events.log import EventLog
from podium_serve.events.priority import WaitFunction, lower_priority
from podium_serve.observability.logging import log_event
from podium_serve.wire.event_frames import read_event_frame
from podium_serve.wire.messages import AppendRequest, Message, StatusError

WAL_FLUSH_ENTRY_COUNT = 16
"""SQLite would otherwise flush its WAL inside a commit, while requests wait for that entry to be applied."""


def has_tables(bundle: Bundle) -> bool:
    """Return whether any step of `bundle` can take new rows."""
    return any(type(step).refreshed is not Step.refreshed for step in bundle.steps)


class LiveBundle:
    """A bundle with every committed entry of its log applied, as `Bundle.refresh` would apply it.

    Args:
        bundle: The bundle, as it is stored in the log's directory.
        log: Its log.
        finish: Receives each updated bundle before it is used.

    Attributes:
        sequence: The last entry that has been applied.
        rejected_sequences: The committed entries that were skipped, because the bundle now refuses them.
    """

    def __init__(
        self, bundle: Bundle, log: EventLog, finish: Callable[[Bundle], None] = Bundle.build_caches
    ) -> None:
        self.log = log
        # A compaction may have been killed between its rename and its record.
        log.record_checkpoint()
        self.sequence = log.read_compacted_sequence()
        self.rejected_sequences: list[int] = []
        self._bundle = bundle
        self._finish = finish
        self._lock = threading.RLock()
        finish(bundle)

    def apply_entries(self) -> Bundle:
        """Apply the entries that any process has committed so far, and return the resulting bundle.

        Raises:
            StatusError: UNAVAILABLE, if they have been compacted into a bundle that is not loaded yet.
        """
        last_sequence = self.log.read_last_sequence()
        while self.sequence < last_sequence:
            with self._lock:
                if self.sequence < last_sequence:
                    self._apply_entry(self.sequence + 1)
        return self._bundle

    def _apply_entry(self, sequence: int) -> None:
        if (data := self.log.read_request(sequence)) is None:
            message = f"Entry {sequence} has been compacted, and the bundle is being reloaded. Retry later."
            raise StatusError(grpc.StatusCode.UNAVAILABLE, message)
        try:
            self._bundle = self._add_rows(AppendRequest.FromString(data))
        except InputError:
            # The entry passed the checks of an earlier bundle in this directory. The reason may quote a row.
            log_event("events_rejected", logging.ERROR, log=str(self.log.path), sequence=sequence)
            self.rejected_sequences.append(sequence)
        self.sequence = sequence

    def append_request(self, request: Message, wait_for_scoring: WaitFunction = lambda _: None) -> bool:
        """Check a request, commit it to disk, and apply it.

        Args:
            request: The AppendEventsRequest.
            wait_for_scoring: Pauses the parsing while inference requests are in progress.

        Returns:
            False if a request with the same id and contents has been committed before.

        Raises:
            InputError: The bundle uses no such table, or the rows are invalid. Nothing has changed.
        """
        data = request.SerializeToString(deterministic=True)
        request_key = compute_digest(data) if request.id else None
        # Catching up first keeps the transaction, which blocks the other workers, short.
        self.apply_entries()
        with self._lock:
            with self.log.open_transaction():
                self.apply_entries()
                if request_key and self.log.has_request_key(request_key):
                    return False
                with lower_priority(wait_for_scoring):
                    bundle = self._add_rows(request)
                self.log.insert_request(data, request_key)
            self._bundle = bundle
            self.sequence += 1
            is_flush_due = self.sequence % WAL_FLUSH_ENTRY_COUNT == 0
        if is_flush_due:
            self.log.flush_wal()
        return True

    def _add_rows(self, request: Message) -> Bundle:
        if (bundle := self._bundle.add_table_rows(request.table, read_event_frame(request))) is None:
            raise InputError(
                f"The model uses no table {request.table[:100]!r}. Name a table that its features read."
            )
        self._finish(bundle)
        return bundle

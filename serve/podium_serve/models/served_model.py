"""The interface of one loaded version of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from podium.arrays import Rows
from podium_serve.events.live_bundle import LiveBundle
from podium_serve.models.batching import ResultCallback
from podium_serve.observability.metrics import LATENCY, REQUESTS
from podium_serve.wire.base_signature import BaseSignature


class ServedModel(ABC):
    """A model version with its wire signature and metrics.

    Args:
        name: The model's name.
        version: Its version, as a decimal number.
        signature: Its inputs and outputs.

    Attributes:
        platform: The `platform` of its metadata.
        live_bundle: Its bundle and event log, or None if it has no log.
    """

    platform: str
    live_bundle: LiveBundle | None = None

    def __init__(self, name: str, version: str, signature: BaseSignature) -> None:
        self.name = name
        self.version = version
        self.signature = signature
        self.success_counter = REQUESTS.labels(name, version, "OK")
        self.latency = LATENCY.labels(name, version)

    @abstractmethod
    def submit_rows(
        self,
        rows: Rows,
        output_names: Sequence[str],
        is_active: Callable[[], bool],
        on_result: ResultCallback,
    ) -> None:
        """Start scoring one request, without blocking. This method is thread-safe.

        Args:
            rows: The result of `signature.read_request`.
            output_names: The outputs to compute.
            is_active: Returns whether the caller still needs the result.
            on_result: Called once, on any thread, with tensors that include `output_names` or with the error.
                That is a `StatusError` if `is_active` returned False before the rows were scored.
        """

    def flush_metrics(self) -> None:  # noqa: B027
        """Add any buffered observations to the metrics."""

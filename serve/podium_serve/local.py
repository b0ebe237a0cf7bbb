"""A server subprocess on a free loopback port, for tests, demos and notebooks."""

import json
import subprocess
import sys
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from podium.errors import InputError, PodiumError

if TYPE_CHECKING:
    from podium_serve.client import Client


@dataclass
class LocalServer:
    """A running `podium serve` process.

    Attributes:
        process: The supervisor process.
        log: The lines that it has written to standard error so far.
    """

    process: subprocess.Popen[str]
    log: list[str] = field(default_factory=list)

    @property
    def address(self) -> str:
        """The HOST:PORT that it listens on."""
        return self.get_events("serving")[0]["address"]

    @property
    def http_address(self) -> str:
        """The HOST:PORT of its REST interface, if it was started with `--http-port`."""
        return f"{self.address.rpartition(':')[0]}:{self.get_events('serving')[0]['http_port']}"

    def client(self, name: str | None = None, **options: Any) -> Client:
        """Return a `Client` of this server for the model `name`, with the keyword arguments `options`."""
        from podium_serve.client import Client

        return Client(self.address, name, **options)

    def get_events(self, event: str) -> list[dict[str, Any]]:
        """Return the log records so far whose "event" equals `event`, such as "loaded"."""
        records = []
        for line in list(self.log):
            with suppress(ValueError, TypeError, KeyError):
                if (record := json.loads(line))["event"] == event:
                    records.append(record)
        return records


@contextmanager
def serving(run: Path | str, *options: object, env: Mapping[str, str] | None = None) -> Iterator[LocalServer]:
    """Run `podium serve` for the duration of a `with` block.

    Args:
        run: A run or bundle directory, or a directory of them.
        *options: Further command line arguments.
        env: The environment of the process. None inherits it.

    Yields:
        The server, once it accepts calls.

    Raises:
        InputError: The server rejected `run` or `options`.
    """
    entry_point = [sys.executable, "-c", "from podium.cli import main; main()"]
    command = [*entry_point, "serve", str(run), "--port", "0", *map(str, options)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", env=env) as process:
        server = LocalServer(process)
        lines: Iterable[str] = process.stderr or []
        reader = threading.Thread(target=server.log.extend, args=[lines], daemon=True)
        try:
            for line in lines:
                server.log.append(line)
                if server.get_events("serving"):
                    break
            else:
                error_type = InputError if process.wait() == InputError.exit_code else PodiumError
                raise error_type(
                    f"podium serve {run} exited with status {process.returncode}: {''.join(server.log)}"
                )
            reader.start()
            yield server
        finally:
            process.terminate()
            process.wait()
            if reader.is_alive():
                reader.join()

"""Contains a failure in one plugin's callback, so that the run continues without it."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

from podium.errors import InputError, InstallationError, make_import_error
from podium.registry import Registry

log = logging.getLogger("podium")


@contextmanager
def isolate_failure(registry: Registry, kind: str, name: str) -> Iterator[None]:
    """Log an exception from the block once, with the plugin that it came from, and suppress it.

    Args:
        registry: The registry that holds the entry. The failure is added to its `errors`.
        kind: The entry's kind, such as "operators".
        name: The registered name of the entry that the block calls.

    Raises:
        InputError: The block rejected the user's input.
        InstallationError: A built-in entry failed to import a module.
    """
    try:
        yield
    except InputError, InstallationError:
        raise
    except Exception as error:
        entry = registry.entries[kind][name]
        subject = kind.removesuffix("s").capitalize()
        if isinstance(error, ImportError) and entry.is_built_in:
            raise make_import_error(f"{subject} {name!r}", error.name or name, str(error)) from error
        message = f"{subject} {name} failed and is skipped: {error!r} (plugin {entry.origin})"
        if message not in registry.errors:
            registry.errors.append(message)
            log.warning("%s", message)

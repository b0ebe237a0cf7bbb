"""Imports the objects that a task file names as "module:attribute"."""

from operator import attrgetter
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from podium.errors import InputError


def import_reference(reference: str, directory: Path) -> Any:
    """Return the object that "module:attribute" names.

    Args:
        reference: The module is a file in `directory`, or else an installed module.
        directory: The directory of the task file.

    Raises:
        InputError: The import fails.
    """
    module_name, _, attribute = reference.partition(":")
    path = directory / f"{module_name.replace('.', '/')}.py"
    try:
        if path.is_file():
            # A module outside sys.modules is pickled by value, so workers need no import path, and an edit
            # of its code changes the hash of the saved jobs. A cached .pyc would pickle to other bytes than
            # its source, and so prevent a resume.
            module = ModuleType(module_name)
            module.__file__ = str(path)
            exec(compile(path.read_bytes(), module.__file__, "exec"), vars(module))
            return attrgetter(attribute)(module)
        return resolve_name(reference)
    except Exception as error:
        raise InputError(
            f"{reference!r} cannot be imported: {error!r}. Define {attribute!r} in {path}, "
            "or in an installed module."
        ) from error

"""The errors that the command line prints as a message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib.util import find_spec


class PodiumError(Exception):
    """The base class of Podium's errors.

    Attributes:
        exit_code: The exit status of the `podium` command.
    """

    exit_code = 1


class InputError(PodiumError, ValueError):
    """The user's input is invalid. The message names the file, column, value and remedy."""

    exit_code = 2


class BudgetError(InputError):
    """No model can finish training within the time budget."""


class MissingPluginError(InputError):
    """A bundle needs a plugin that is not installed."""


class InstallationError(PodiumError):
    """A library that Podium depends on is missing or fails to import."""


class ExportError(PodiumError):
    """The ONNX graph does not reproduce the trained models, or is too large."""


def suggest_name(name: str, known: Iterable[str]) -> str:
    """Return a sentence that suggests the entry of `known` closest to `name`, or lists up to 30 entries.

    >>> suggest_name("mertic", ["metric", "target"])
    "Did you mean 'metric'?"
    """
    names = sorted(known)
    if nearest := get_close_matches(name, names, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(names[:30])}{', ...' * (len(names) > 30)}."


def format_install_hint(extra: str) -> str:
    """Return the instruction that installs the optional dependency group `extra`."""
    directory = "./scoring" if is_scoring_install() else "."
    return f'in Podium\'s source directory, run pip install "{directory}[{extra}]"'


def is_scoring_install() -> bool:
    """Return whether every boosting library is absent. If only some are, a full install is broken."""
    return not any(map(find_spec, ("lightgbm", "xgboost", "catboost")))


def require_training_libraries(command: str) -> None:
    """Raise an `InstallationError` that names `command`, such as "run", if this is a scoring install."""
    if is_scoring_install():
        raise InstallationError(
            f"Podium's `{command}` needs the training libraries, and this install can only score and serve. "
            "To train, run `pip install .` in Podium's source directory."
        )


def make_import_error(subject: str, module: str, cause: str) -> InstallationError:
    """Return the error for a broken installation.

    Args:
        subject: What needs the module, such as "Model 'linear'".
        module: The dotted name of the module that failed to import.
        cause: The text of the original error.
    """
    extra = "csv" if module == "duckdb" else "steps"
    remedy = (
        f'In Podium\'s source directory, run `pip install "./scoring[{extra}]"`.'
        if is_scoring_install()
        else "Install compatible versions with `pip install --force-reinstall .` in Podium's directory, "
        "with the extras that you use."
    )
    return InstallationError(
        f"{subject} cannot import the package {module.partition('.')[0]}: {cause}. {remedy}"
    )

"""Finds the files of a pretrained model, which a task names by a directory or on the Hugging Face Hub."""

from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Self

from podium.errors import InputError, format_install_hint
from podium.task import Task


def require_module(name: str, subject: str, extra: str) -> None:
    """Raise `InputError` if the module `name` is not installed. `subject` needs it, and `extra` has it."""
    if find_spec(name) is None:
        raise InputError(f"{subject} needs {name}, which is not installed: {format_install_hint(extra)}")


@dataclass(frozen=True)
class ModelSource:
    """The location of a pretrained model.

    Attributes:
        model: An absolute directory, or else a model name on the Hub.
        revision: The Hub revision.
        key: The task's table that names the model, for error messages.
        extra: The optional dependency group that installs the Hub's client.
        is_cached: Whether the files were downloaded earlier in the run, so that the Hub is not asked again.
    """

    model: str
    revision: str | None
    key: str
    extra: str
    is_cached: bool = False

    def resolve_directory(self, task: Task) -> Self:
        """Return the source with an absolute `model` if that is a directory.

        A relative directory is resolved against the training file's directory, then the working directory.

        Raises:
            InputError: If `model` is written as a path, and is not a directory.
        """
        for parent in [task.train.parent, Path()] if isinstance(task.train, Path) else [Path()]:
            if (directory := parent / Path(self.model).expanduser()).is_dir():
                return replace(self, model=str(directory.absolute()))
        if Path(self.model).is_absolute() or self.model.startswith((".", "~")):
            raise InputError(
                f"{self.key}.model={self.model!r} is not a directory. "
                "Give an existing directory, or a model name on the Hugging Face Hub."
            )
        return self

    def fetch_file(self, filename: str) -> Path:
        """Return the path of the model's file `filename`, after downloading it if `model` is a name.

        Raises:
            InputError: If the file is absent or the download fails.
        """
        if Path(self.model).is_absolute():
            if not (path := Path(self.model) / filename).is_file():
                raise InputError(
                    f"{self.key}: {path} does not exist. Set `model` to a directory that has {filename}."
                )
            return path
        require_module("huggingface_hub", self.key, self.extra)
        from huggingface_hub import hf_hub_download

        try:
            return Path(
                hf_hub_download(self.model, filename, revision=self.revision, local_files_only=self.is_cached)
            )
        except Exception as error:
            raise InputError(
                f"{self.key}.model={self.model!r} is not a directory, and downloading {filename} from "
                f"the Hugging Face Hub raised {type(error).__name__}. Check the name and the connection, or "
                "give a directory."
            ) from error

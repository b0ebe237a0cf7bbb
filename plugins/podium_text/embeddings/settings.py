"""The sentence encoder's settings, and the location of its files."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field, ValidationError

from podium.errors import InputError
from podium.model_files import ModelSource, require_module
from podium.task import StrictModel, Task

SETTINGS_KEY = "settings.sentence_encoder"


class EncoderSettings(StrictModel):
    """The task's `[settings.sentence_encoder]`.

    Attributes:
        model: A directory, or else a model name on the Hugging Face Hub.
        file: The ONNX file within it. The default is model.onnx if a directory has it, or onnx/model.onnx.
        revision: The Hub revision.
        pooling: Whether a text's vector is the mean of its tokens' vectors, or the first one.
        max_tokens: The length to which texts are truncated.
    """

    model: str = Field(min_length=1)
    file: str | None = None
    revision: str | None = None
    pooling: Literal["mean", "first"] = "mean"
    max_tokens: int = Field(128, ge=4, le=8192)

    @classmethod
    def from_task(cls, task: Task) -> Self:
        """Return the settings of `task`, with a `model` directory made absolute.

        A relative directory is resolved against the training file's directory, then the working directory.

        Raises:
            InputError: If a setting is invalid, or the `text` extra is not installed.
        """
        try:
            settings = cls.model_validate(task.settings.get("sentence_encoder", {}))
        except ValidationError as error:
            detail = error.errors()[0]
            key = ".".join([SETTINGS_KEY, *map(str, detail["loc"])])
            raise InputError(
                f"{key}: {detail['msg'].removeprefix('Value error, ')} (got {detail['input']!r})"
            ) from error
        require_module("tokenizers", SETTINGS_KEY, "text")
        return settings.model_copy(update={"model": settings.source.resolve_directory(task).model})

    @property
    def source(self) -> ModelSource:
        """The location of the model's files."""
        return ModelSource(self.model, self.revision, SETTINGS_KEY, "text")

    def fetch_files(self) -> tuple[Path, Path]:
        """Return the paths of the tokenizer and the ONNX model, after downloading them if `model` is a name.

        Raises:
            InputError: If a file is absent or the download fails.
        """
        directory = Path(self.model)
        is_flat = directory.is_absolute() and (directory / "model.onnx").is_file()
        filename = self.file or ("model.onnx" if is_flat else "onnx/model.onnx")
        return self.source.fetch_file("tokenizer.json"), self.source.fetch_file(filename)

"""What a domain declares about the search for its kind of task."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from podium.task import Task


@dataclass(frozen=True)
class SearchDefaults:
    """A domain's defaults for the task's search keys. A key that the task sets always wins.

    Attributes:
        excluded: Models and operators that run only where the task names them, in `models`, `operators`
            or `settings`.
        models: The models to run where the task has no `models`. None runs every default model.
        settings: Default settings, by the name of a model or an operator.
        folds: The number of folds. None leaves it to the validator.
        validator: The name of a validator. None selects the most suitable one.
    """

    excluded: Collection[str] = ()
    models: Sequence[str] | None = None
    settings: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    folds: int | None = None
    validator: str | None = None

    def apply[T: Task](self, task: T) -> T:
        """Return a copy of `task` with these defaults in the keys that it leaves unset."""
        named = {*(task.models or ()), *(task.operators or ()), *task.settings}
        settings = {name: {**own, **task.settings.get(name, {})} for name, own in self.settings.items()}
        keys = {
            "exclude": [*task.exclude, *(name for name in self.excluded if name not in named)],
            "models": self.models if task.models is None else task.models,
            "settings": task.settings | settings,
            "folds": task.folds or self.folds,
            "validator": task.validator or self.validator,
        }
        return task.model_copy(
            update={key: value for key, value in keys.items() if value != getattr(task, key)}
        )

"""The conformance suite: tests of the contracts of operators, models, validators and metrics.

@pytest.mark.parametrize("check", conformance(my_plugin), ids=str)
def test_conformance(check):
    check()
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial

from podium.registry import discover, get_installed_registry
from podium.task import Task
from podium.testing import metrics, models, operators, validators
from podium.testing.fixture import ConformanceError, TaskFixture
from podium.testing.tasks import sample_tasks

__all__ = ["ConformanceCheck", "ConformanceError", "conformance", "sample_tasks"]

_SUBJECT_TYPES: dict[str, type] = {
    "operators": operators.OperatorUnderTest,
    "models": models.ModelUnderTest,
    "validators": validators.ValidatorUnderTest,
    "metrics": metrics.MetricUnderTest,
}


@dataclass(frozen=True)
class ConformanceCheck:
    """One check of one component. Calling it raises `ConformanceError` if the component fails.

    Attributes:
        part: The component's registered name.
        name: The check's name, such as "export".
        subjects: Returns a test subject for each task to which the component applies.
    """

    part: str
    name: str
    subjects: Callable[[], Sequence[object]]

    def __str__(self) -> str:
        return f"{self.part}-{self.name}"

    def __call__(self) -> None:
        if not (subjects := self.subjects()):
            raise ConformanceError(
                f"{self.part} applies to none of the tasks. Pass `conformance` a task that it accepts."
            )
        for subject in subjects:
            getattr(subject, f"check_{self.name}")()


def conformance(plugin: object, *tasks: Task) -> list[ConformanceCheck]:
    """Build the checks for every operator, model, validator and metric of a plugin.

    Args:
        plugin: The module or object that defines the plugin's hooks.
        *tasks: Small tasks to run the checks on. The default is `sample_tasks()`.

    Returns:
        The checks, which do no work until they are called.

    Raises:
        ConformanceError: The plugin registers nothing to check.
    """
    registry = get_installed_registry() if _is_installed(plugin) else discover([plugin])
    fixtures = [TaskFixture(task, registry) for task in tasks or sample_tasks().values()]
    if checks := list(_generate_checks(plugin, fixtures)):
        return checks
    raise ConformanceError(
        f"plugin={plugin!r} registers no operator, model, validator or metric, so nothing would be checked. "
        "Pass the module or object that defines the hooks."
    )


def _get_registered_names(plugin: object, kind: str) -> list[str]:
    return list(getattr(plugin, f"podium_{kind}", dict)() or {})


def _is_installed(plugin: object) -> bool:
    entries = (entry for named in get_installed_registry().entries.values() for entry in named.values())
    return any(entry.module == getattr(plugin, "__name__", "?") for entry in entries)


def _generate_checks(plugin: object, fixtures: list[TaskFixture]) -> Iterator[ConformanceCheck]:
    for kind, subject_type in _SUBJECT_TYPES.items():
        for name in _get_registered_names(plugin, kind):
            subjects = cache(partial(_create_subjects, subject_type, name, fixtures))
            check_names = [
                method.removeprefix("check_") for method in vars(subject_type) if method.startswith("check_")
            ]
            yield from (ConformanceCheck(name, check, subjects) for check in check_names)


def _create_subjects(subject_type: type, name: str, fixtures: list[TaskFixture]) -> list[object]:
    subjects = (subject_type(name, fixture) for fixture in fixtures)
    return [subject for subject in subjects if subject.is_applicable()]

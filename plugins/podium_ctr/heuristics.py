"""Which tasks the click models suit, and their variants for the first level of a stack."""

from collections.abc import Iterator

from podium.examples import Examples
from podium.models import Recipe
from podium_ctr.behaviour import columns
from podium_ctr.task import CtrTask

MULTICLASS_REASON = "it outputs one score, and the task has more than two classes"


def is_ctr_task(examples: Examples) -> bool:
    """Return whether `examples` come from a task with `kind = "ctr"`."""
    return isinstance(examples.task, CtrTask)


def generate_variant_recipes(examples: Examples, rank: float) -> Iterator[Recipe]:
    """Yield recipes that train on the recent half of the rows, and without behaviour features.

    Args:
        examples: The task's examples, which determine the variants that apply.
        rank: The priority of the first variant. Lower runs earlier.
    """
    if examples.time is not None:
        yield Recipe({"recent_share": 0.5}, rank, share=0.1)
    if columns.HISTORY in examples.columns:
        yield Recipe({"without": ["behaviour"]}, rank + 10, share=0.1)

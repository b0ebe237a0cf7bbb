"""Decides once per run whether its processes score trees in the compiled kernels.

Workers then measure each model's cost in the runtime that the export and the server use.
"""

from podium.compiled.loading import (
    compile_kernels,
    compile_program_kernels,
    compile_row_kernel,
    load_cached_kernels,
)
from podium.engine.context.run_context import RunContext

KERNELS_KEY = "tree-kernels"
LATENCY_LIMIT_KEY = "latency-limit"
"""Present in the store if the run has a `max_latency`."""
MIN_KERNEL_SECONDS = 25
"""Loading takes about a second in each process, and compiling takes eight once per installation."""
MIN_PROGRAM_KERNEL_SECONDS = 120
"""Compiling those of row programs takes eight more. They speed up a long test, and the reported latency."""


def prepare_run_kernels(
    context: RunContext, remaining_seconds: float, *, needs_fast_trees: bool, has_latency_limit: bool = False
) -> None:
    """Load the kernels in the main process if the run benefits, and record that for its workers.

    Args:
        context: The run's context, whose store holds the decision.
        remaining_seconds: The rest of the budget, or 0 if the run may end before it.
        needs_fast_trees: Whether to use cached kernels in any case: for a `max_latency`, which applies to
            the server's runtime, for a test that is long enough to repay them, or to replay a run that did.
        has_latency_limit: Whether the run has a `max_latency`, which needs the kernel of row programs.
    """
    if has_latency_limit:
        context.store.put(LATENCY_LIMIT_KEY, True)
    if remaining_seconds >= MIN_KERNEL_SECONDS:
        compile_kernels()
        if remaining_seconds >= MIN_PROGRAM_KERNEL_SECONDS:
            compile_program_kernels()
        elif has_latency_limit:
            compile_row_kernel()
    elif not (needs_fast_trees and load_cached_kernels()):
        context.store.discard(KERNELS_KEY)
        return
    context.store.put(KERNELS_KEY, True)


def load_run_kernels(context: RunContext) -> None:
    """Load the kernels in a worker if the run of `context` uses them. It never compiles."""
    if KERNELS_KEY in context.store:
        load_cached_kernels()

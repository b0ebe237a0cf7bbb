"""Load the kernels from numba's disk cache, or compile them."""

from collections.abc import Callable, Mapping
from functools import cache
from threading import get_ident
from typing import Any


class _CacheMissError(Exception):
    """numba was about to compile a kernel."""


@cache
def compile_kernels() -> None:
    """Make the kernels callable: load them from the disk cache, or else compile and store them."""
    from podium.compiled import expansion_kernels, kernels, traversal

    signatures = {kernel: [types] for kernel, types in (kernels.SIGNATURES | traversal.SIGNATURES).items()}
    signatures[expansion_kernels.add_term] = list(expansion_kernels.SIGNATURES.values())
    _compile_signatures(signatures)


@cache
def compile_row_kernel() -> None:
    """Do the same for the interpreter of a single row's programs."""
    from podium.compiled.row_kernels import SIGNATURE, run_row

    _compile_signatures({run_row: [SIGNATURE]})


@cache
def compile_program_kernels() -> None:
    """Do the same for that interpreter, and for the one of a batch's programs."""
    from podium.compiled.row_kernels import SIGNATURE, run_blocks

    compile_row_kernel()
    _compile_signatures({run_blocks: [SIGNATURE]})


def are_kernels_loaded() -> bool:
    """Return whether this process has already loaded or compiled the kernels."""
    return compile_kernels.cache_info().currsize > 0


def load_cached_kernels() -> bool:
    """Load the kernels only if that needs no compilation.

    Returns:
        Whether the kernels are loaded. If not, `CompiledRuntime` would take seconds to compile them.
    """
    return _load_from_cache(compile_kernels)


def load_cached_row_kernel() -> bool:
    """Load the interpreter of a single row only if it is cached, and return whether it is loaded."""
    return _load_from_cache(compile_row_kernel)


def load_cached_program_kernels() -> bool:
    """Do the same for both interpreters."""
    return _load_from_cache(compile_program_kernels)


def _compile_signatures(signatures: Mapping[Any, list[Any]]) -> None:
    from numba.core.compiler_lock import global_compiler_lock

    with global_compiler_lock:
        for kernel, variants in signatures.items():
            if len(kernel.signatures) < len(variants):
                for signature in variants:
                    kernel.compile(signature)
                # Otherwise numba compiles a second version for writable arrays.
                kernel.disable_compile()


def _load_from_cache(compile_function: Callable[[], None]) -> bool:
    from numba.core import event

    thread_id = get_ident()

    class CompilationGuard(event.Listener):
        """numba emits its compile event after a cache miss, and to the listeners of all threads."""

        def on_start(self, _: Any) -> None:
            if get_ident() == thread_id:
                raise _CacheMissError

        def on_end(self, _: Any) -> None:
            pass

    try:
        with event.install_listener("numba:compile", CompilationGuard()):
            compile_function()
    except _CacheMissError:
        return False
    return True

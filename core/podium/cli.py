"""The `podium` command. Libraries are imported inside commands, so that `--help` is fast."""

import inspect
import logging
import sys
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

import podium
from podium.atomic_write import check_output_file
from podium.errors import InputError, PodiumError, require_training_libraries
from podium.registry import get_installed_registry

if TYPE_CHECKING:
    from podium.results import Result

app = typer.Typer(
    help=podium.__doc__,
    no_args_is_help=True,
    context_settings={"help_option_names": ["-h", "--help"]},
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

TaskPath = Annotated[Path, Argument(metavar="TASK", help="A task.toml, or a task or contest directory.")]
RunPath = Annotated[Path, Argument(metavar="RUN", help="A run directory or a bundle directory.")]
RowsPath = Annotated[Path, Argument(metavar="ROWS", help="A file with the columns of the test file.")]
BUDGET_OPTION = Option(metavar="SECONDS", help="Total time budget. Default: the task's `budget`, or 60.")
OutputFile = Annotated[
    Path, Option(metavar="FILE", help="Output file: CSV, TSV, Parquet, Feather, JSON or xlsx, by its suffix.")
]
Seed = Annotated[int, Option(help="Random seed for folds and models.")]


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"podium {podium.__version__}")
        raise typer.Exit


@app.callback()
def _parse_global_options(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    task: TaskPath,
    budget: Annotated[float | None, BUDGET_OPTION] = None,
    out: Annotated[Path | None, Option(metavar="RUN", help="Output directory. Default: runs/TASK.")] = None,
    seed: Annotated[int | None, Option(help="Random seed for folds and models. Default: 0.")] = None,
    models: Annotated[str | None, Option(help="Comma-separated models to train.")] = None,
    exclude: Annotated[str | None, Option(help="Comma-separated models and operators to skip.")] = None,
    trials: Annotated[int | None, Option(min=1, help="Maximum number of trials.")] = None,
    cores: Annotated[int | None, Option(help="Number of CPU cores. Default: all available.")] = None,
    memory: Annotated[
        str | None, Option(metavar="SIZE", help="Memory limit, such as 8GB. Default: all available.")
    ] = None,
    cluster: Annotated[str | None, Option(metavar="ADDRESS", help="Train on this Dask scheduler.")] = None,
    cache: Annotated[Path | None, Option(metavar="DIR", help="Feature cache shared between runs.")] = None,
    plan: Annotated[
        Path | None, Option(metavar="RUN", help="Replay this run's plan, with no time limit.")
    ] = None,
    max_latency: Annotated[
        float | None, Option(metavar="MS", help="Maximum prediction latency for one row.")
    ] = None,
    more: Annotated[
        bool, Option("--more", help="Continue a finished run for --budget more seconds.")
    ] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a finished run.")] = False,
    quiet: Annotated[bool, Option("--quiet", help="Hide the progress display.")] = False,
) -> None:
    """Train an ensemble, and write its submission, bundle and report."""
    require_training_libraries("run")
    from podium.engine.execution.workers import start_first_worker, stop_idle_workers

    keys: dict[str, Any] = {
        "models": _split_names(models),
        "exclude": _split_names(exclude),
        "trials": trials,
    }
    out = out or Path("runs") / (task if task.is_dir() else task.parent).resolve().name
    options: dict[str, Any] = {
        "cores": cores,
        "memory": memory,
        "cluster": cluster,
        "cache": cache,
        "plan": plan,
        "max_latency": max_latency,
        "more": more,
        "overwrite": overwrite,
    }
    start_first_worker()
    try:
        from podium.task import load_task

        loaded_task = load_task(task).with_keys(**{name: value for name, value in keys.items() if value})
        result = podium.run(
            loaded_task, budget, out, seed=seed, quiet=quiet, started=podium.IMPORTED_AT, **options
        )
    finally:
        stop_idle_workers()
    print_result(result)


def print_result(result: Result) -> None:
    """Print the score of `result` and the paths of its output files."""
    print(result)
    for label, name in (("Submission", "submission.csv"), ("Report", "report.html"), ("Bundle", "model")):
        if (result.folder / name).exists():
            print(f"{label + ':':<12}{result.folder / name}")


@app.command()
def predict(
    run: RunPath,
    rows: RowsPath,
    out: OutputFile,
    server: Annotated[
        str | None, Option(metavar="ADDRESS", help="Predict on this server. RUN gives the model's name.")
    ] = None,
    probabilities: Annotated[
        bool, Option("--probabilities", help="Write class probabilities, whatever the metric.")
    ] = False,
) -> None:
    """Predict the rows of a file of any size, and write the submission."""
    from podium.bundle import read_row_batches
    from podium.bundle.probabilities import predict_probabilities
    from podium.engine.artifacts.ownership import list_protected_paths
    from podium.reading import check_output_format, write_batches

    check_output_format(out)
    check_output_file(out, [rows, *list_protected_paths(run)])
    model = (
        get_installed_registry().resolve("clients", "grpc")(server, run.resolve().name)
        if server
        else podium.load(run)
    )
    frames = read_row_batches(model.manifest, rows, get_installed_registry())
    predict_frame = partial(predict_probabilities, model) if probabilities else model.predict
    write_batches(map(predict_frame, frames), out, header=probabilities or model.manifest.answer.header)


@app.command()
def explain(
    run: RunPath,
    rows: RowsPath,
    out: OutputFile,
    output: Annotated[str | None, Option(metavar="NAME", help="The class or target to explain.")] = None,
    background: Annotated[
        Path | None, Option(metavar="FILE", help="Rows to compare with. Default: the bundle's background.")
    ] = None,
) -> None:
    """Write each input column's contribution to the prediction of each row."""
    from podium.bundle import read_row_batches
    from podium.engine.artifacts.ownership import list_protected_paths
    from podium.reading import check_output_format, write_batches

    check_output_format(out)
    check_output_file(out, [rows, *filter(None, [background]), *list_protected_paths(run)])
    bundle = podium.load(run)
    frames = read_row_batches(bundle.manifest, rows, bundle.registry)
    write_batches((bundle.explain(frame, output=output, background=background) for frame in frames), out)


@app.command()
def features(
    task: TaskPath,
    out: OutputFile,
    budget: Annotated[float, Option(metavar="SECONDS", min=1, help="Time budget.")] = 60,
    seed: Seed = 0,
) -> None:
    """Write the selected features of the training rows, followed by those of the test rows."""
    require_training_libraries("features")
    from podium.reading import check_output_format, write_table
    from podium.task import load_task

    check_output_format(out)
    loaded_task = load_task(task)
    inputs = [source for source in loaded_task.iterate_sources() if isinstance(source, Path)]
    inputs.append(task / "task.toml" if task.is_dir() else task)
    if not all(isinstance(source, Path) for source in loaded_task.iterate_sources()):
        # A contest format read files of the download into DataFrames, so any of them may be an input.
        inputs += [path for path in task.rglob("*") if path.is_file()]
    check_output_file(out, inputs)
    table = podium.select_features(loaded_task, budget, seed=seed)
    write_table(table, out)
    print(f"Wrote {len(table):,} rows and {table.shape[1]} columns to {out}")


@app.command()
def refresh(
    run: RunPath,
    table: Annotated[
        list[str] | None, Option(metavar="NAME=FILE", help="Rows to add to a table. Repeatable.")
    ] = None,
    refit: Annotated[
        bool, Option("--refit", help="Fit a recommender's item graphs on all clicks, even if no fit is due.")
    ] = False,
) -> None:
    """Add newer events to a bundle, without retraining."""
    if not (table or refit):
        raise InputError("There is nothing to refresh. Give --table NAME=FILE, or --refit.")
    for pair in table or ():
        if "=" not in pair:
            raise InputError(f"--table must have the form NAME=FILE, got {pair!r}.")
    bundle = podium.load(run)
    bundle.refresh(dict(pair.split("=", 1) for pair in table or ()), refit=refit)
    print(f"Refreshed {bundle.folder}")


@app.command()
def plugins() -> None:
    """List the components that each plugin registers."""
    registry = get_installed_registry()
    listing = dict[str, dict[str, list[str]]]()
    for kind, entries in registry.entries.items():
        for name, entry in entries.items():
            listing.setdefault(entry.origin, {}).setdefault(kind, []).append(name)
    for origin, kinds in sorted(listing.items()):
        print(origin, *(f"  {kind}: {', '.join(names)}" for kind, names in kinds.items()), sep="\n")
    for error in registry.errors:
        print(f"Error in {error}")


def _split_names(text: str | None) -> list[str]:
    return [name.strip() for name in (text or "").split(",") if name.strip()]


def main() -> None:
    """Run the `podium` command. A `PodiumError` is printed as a message, and sets the exit status."""
    logging.basicConfig(format="%(levelname)s: %(message)s")
    for name, command in get_installed_registry().all("commands").items():
        app.command(name)(command)
    for info in app.registered_commands:
        # Click truncates a summary that it derives itself, and wraps one that it is given.
        info.short_help = inspect.cleandoc(info.callback.__doc__ or "").partition("\n\n")[0]
    try:
        app()
    except PodiumError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)

"""`podium ffm`: trains one factorisation machine on a file that is too large for `podium run`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, echo


def train_ffm(
    train: Annotated[Path, Argument(help="A file in libffm's format.")],
    out: Annotated[Path, Option(help="A new directory, for `podium predict` and `podium serve`.")],
    valid: Annotated[Path | None, Option(help="A file to stop early on.")] = None,
    field_aware: Annotated[bool, Option("--ffm/--fm")] = True,
    size: Annotated[int, Option(help="k, the length of a vector.")] = 4,
    rate: Annotated[float, Option(help="The AdaGrad learning rate.")] = 0.2,
    penalty: Annotated[float, Option(help="The L2 penalty.")] = 2e-5,
    epochs: Annotated[int, Option(help="The maximum number of epochs.")] = 15,
    cores: Annotated[
        int | None, Option(min=1, help="Threads. With more than one, results vary slightly between runs.")
    ] = None,
    seed: Annotated[int, Option(min=0)] = 0,
) -> None:
    """Train one factorisation machine from disk, in bounded memory."""
    from podium.effort import Effort, count_allowed_cores
    from podium_ctr.fm.out_of_core import train_from_disk
    from podium_ctr.fm.training import TrainingConfig

    config = TrainingConfig(field_aware, size, rate, penalty, epochs=epochs)
    best_epoch = train_from_disk(
        train, valid, out, config, Effort(threads=cores or count_allowed_cores(), seed=seed)
    )
    echo(f"Wrote {out}, with the weights of epoch {best_epoch}.")

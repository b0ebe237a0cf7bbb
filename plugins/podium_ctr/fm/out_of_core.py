"""Trains from disk: the text is parsed once into binary blocks, which each epoch reads one at a time."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import pandas as pd

import podium
from podium.atomic_write import write_atomically
from podium.bundle import save_state
from podium.effort import Effort
from podium.errors import InputError
from podium.manifest import Answer, Input, Manifest, Tensor
from podium.onnx_graph import Graph
from podium_ctr.fm.parameters import FMParameters
from podium_ctr.fm.training import Block, Blocks, Trainer, TrainingConfig
from podium_ctr.fm.vocabulary import Vocabulary, count_fields, count_keys
from podium_ctr.sparse import libffm, multi_valued
from podium_ctr.sparse.hashed_rows import HashedRows

MAX_WEIGHTS = 150_000_000
"""With AdaGrad's sums and the best epoch's copy, this takes 1.8 GB."""
BLOCKS_PER_COUNT_MERGE = 8


class BlockStore:
    """The rows of a libffm file as binary blocks on disk.

    Args:
        path: The file, whose labels are 1 for a click and 0 or -1 otherwise.
        directory: A new directory for the blocks.
    """

    def __init__(self, path: Path, directory: Path) -> None:
        self.files: list[Path] = []
        self.click_count = self.row_count = 0
        counts = []
        directory.mkdir()
        for lines in libffm.read_blocks(path):
            entries = libffm.parse_lines(lines[libffm.FEATURES].combine_chunks())
            labels = lines[libffm.LABEL].to_numpy()
            for label in labels[~np.isin(labels, (-1, 0, 1))][:1]:
                raise InputError(f"{path} has the label {label}. Start each line with 1, or with 0 or -1.")
            self.files.append(directory / str(len(self.files)))
            _write_block(self.files[-1], Block(entries.keys, entries.values, labels > 0))
            self.click_count = self.click_count + int((labels > 0).sum())
            self.row_count = self.row_count + len(labels)
            counts.append(count_keys(entries))
            counts = [_merge_counts(counts)] if len(counts) > BLOCKS_PER_COUNT_MERGE else counts
        self.counts = _merge_counts(counts)

    def encode_blocks(self, vocabulary: Vocabulary) -> Blocks:
        """Rewrite the blocks with the feature ids of `vocabulary`, and return their loaders. Call it once."""
        for file in self.files:
            keys, values, clicked = _read_block(file)
            labels = np.column_stack([clicked, np.ones(len(clicked))]).astype(np.float32)
            _write_block(file, Block(*vocabulary.encode_entries(HashedRows(keys, values)), labels))
        return [partial(_read_block, file, memory_map=True) for file in self.files]


def _merge_counts(counts: list[pd.Series]) -> pd.Series:
    return pd.concat(counts).groupby(level=0, sort=False).sum()


def _write_block(stem: Path, block: Block) -> None:
    for name, array in block._asdict().items():
        np.save(f"{stem}.{name}.npy", array)


def _read_block(stem: Path, memory_map: bool = False) -> Block:
    """Read a block. `memory_map` avoids a copy, and the pages are released with the block."""
    mode: Any = "c" if memory_map else None
    return Block(*(np.asarray(np.load(f"{stem}.{name}.npy", mode)) for name in Block._fields))


def train_from_disk(
    train: Path, valid: Path | None, out: Path, config: TrainingConfig, effort: Effort
) -> int:
    """Train a factorisation machine in bounded memory, and write it as a bundle.

    Args:
        train: A libffm file.
        valid: A libffm file for early stopping.
        out: The bundle's directory, which must not exist.
        config: The hyperparameters.
        effort: The deadline, thread count and seed.

    Returns:
        The number of the epoch whose weights were written.

    Raises:
        InputError: `out` exists, a file is invalid, or training diverged.
    """
    if out.exists(follow_symlinks=False):
        raise InputError(f"out={out} already exists. Remove it, or give another directory.")
    # The blocks go beside the output, since the system's temporary directory may be held in memory.
    with (
        write_atomically(out) as temporary_directory,
        TemporaryDirectory(dir=temporary_directory.parent) as block_directory,
    ):
        store = BlockStore(train, Path(block_directory) / "train")
        max_size = MAX_WEIGHTS // config.get_row_width(count_fields(store.counts))
        vocabulary = Vocabulary.from_counts(store.counts, min_count=2, max_size=max_size)
        valid_blocks = (
            BlockStore(valid, Path(block_directory) / "valid").encode_blocks(vocabulary) if valid else ()
        )
        log_odds = float(np.log((store.click_count + 0.5) / (store.row_count - store.click_count + 0.5)))
        parameters, best_epoch = Trainer(vocabulary, config, log_odds, True, effort).fit(
            store.encode_blocks(vocabulary), valid_blocks
        )
        if not np.isfinite(parameters.linear).all():
            raise InputError(f"Training diverged at rate={config.rate}. Give a lower rate.")
        _save_bundle(parameters, temporary_directory)
    return best_epoch


def _save_bundle(parameters: FMParameters, directory: Path) -> None:
    sample = {
        multi_valued.KEYS: np.zeros((1, 1), np.int32),
        multi_valued.VALUES: np.zeros((1, 1), np.float32),
    }
    graph = Graph(sample)
    keys = graph.cast(graph.input(multi_valued.KEYS), np.int64)
    values = graph.cast(graph.input(multi_valued.VALUES), float)
    probability = graph.op("Sigmoid", graph.op("Gather", parameters.emit(graph, keys, values), 0, axis=1))
    manifest = Manifest(
        podium_version=podium.__version__,
        kind="ctr",
        metric="logloss",
        classes=["0", "1"],
        inputs=[Input(name=libffm.FEATURES, role="category")],
        graph_inputs=[Tensor(name=name, dtype=str(x.dtype), shape=[-1, -1]) for name, x in sample.items()],
        outputs=[Tensor(name="prediction", dtype="float64", shape=[-1])],
        steps=[],
        answer=Answer(id=None, columns=[libffm.LABEL], format="libffm", header=False),
        batch_rows=1024,
    )
    directory.mkdir()
    (directory / "model.onnx").write_bytes(
        graph.finish({"prediction": (probability, np.zeros(1))}).SerializeToString()
    )
    save_state(directory, manifest, [multi_valued.TokenStep([libffm.FEATURES], is_libffm=True)])

"""A pretrained sentence encoder, run by onnxruntime."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Annotated, Any, Self

import numpy as np
import onnxruntime

from podium.arrays import Array
from podium.errors import InputError
from podium.model_files import require_module
from podium.state import StateDirectory, stored_as
from podium_text.embeddings.settings import SETTINGS_KEY, EncoderSettings
from podium_text.tokenization.batch import clear_missing_markers
from podium_text.tokenization.words import MAX_CHARACTERS

BATCH_TOKENS = 512
_PROBE_TEXT = "A man with a hat reads the news, while seven dogs sleep."


@dataclass(frozen=True)
class SentenceEncoder:
    """Embeds texts. Only texts of equal length share a batch, so that no padding changes a result.

    Attributes:
        tokenizer_path: The tokenizer.json file.
        model_path: The ONNX file.
        pooling: "mean" or "first".
        max_tokens: The length to which texts are truncated.
        is_batch_invariant: False for a model, such as a dynamically quantized one, whose output depends on
            the other texts in its batch. It then gets one text at a time.
    """

    tokenizer_path: Path
    model_path: Path
    pooling: Annotated[str, stored_as("pooling")]
    max_tokens: Annotated[int, stored_as("max_tokens")]
    is_batch_invariant: Annotated[bool, stored_as("batches")] = False

    @classmethod
    def from_settings(cls, settings: EncoderSettings) -> Self:
        """Load the encoder that `settings` name, and test it on one text.

        Raises:
            InputError: If its files are absent or cannot encode text.
        """
        encoder = cls(*settings.fetch_files(), settings.pooling, settings.max_tokens)
        try:
            ids = encoder._tokenize_text(_PROBE_TEXT)
            single_output = encoder._run_model([ids])
            batch_output = encoder._run_model([ids, ids[::-1], sorted(ids)])
        except Exception as error:
            raise InputError(
                f"{SETTINGS_KEY}.model: {encoder.model_path} cannot encode text: {error}. Give a "
                "tokenizer.json, and an ONNX file that takes input_ids and first outputs token embeddings."
            ) from error
        return replace(encoder, is_batch_invariant=np.array_equal(single_output[0], batch_output[0]))

    def embed_tokens(self, texts: Iterable[str], threads: int = 1) -> list[Array]:
        """Return the float32 embeddings [tokens, D] of each of `texts`, computed on `threads` threads."""
        texts = [text[:MAX_CHARACTERS] for text in clear_missing_markers(texts)]
        ids = {text: self._tokenize_text(text) for text in dict.fromkeys(texts)}
        texts_by_length = defaultdict(list)
        for text, text_ids in ids.items():
            texts_by_length[len(text_ids)].append(text)
        batches: list[tuple[str, ...]] = []
        for length, group in texts_by_length.items():
            batches += batched(
                group, BATCH_TOKENS // length + 1 if self.is_batch_invariant else 1, strict=False
            )
        embeddings: dict[str, Array] = {}
        with ThreadPoolExecutor(threads) as pool:
            map_function = pool.map if threads > 1 else map
            outputs = map_function(self._run_model, [[ids[text] for text in batch] for batch in batches])
            for batch, output in zip(batches, outputs, strict=True):
                embeddings.update(zip(batch, output, strict=True))
        return [embeddings[text] for text in texts]

    def pool_tokens(self, embeddings: list[Array]) -> Array:
        """Return one vector for each text, [N, D], from the `embeddings` that `embed_tokens` returned."""
        return np.stack(
            [tokens[0] if self.pooling == "first" else tokens.mean(axis=0) for tokens in embeddings]
        )

    def save(self, directory: StateDirectory) -> None:
        """Write the settings, and copies of both files, to `directory`."""
        directory.write_fields(self)
        shutil.copyfile(self.tokenizer_path, directory.path / "tokenizer.json")
        shutil.copyfile(self.model_path, directory.path / "encoder.onnx")

    @classmethod
    def load(cls, directory: StateDirectory) -> Self:
        """Read what `save` wrote to `directory`."""
        require_module("tokenizers", SETTINGS_KEY, "text")
        encoder = directory.read_fields(
            cls, tokenizer_path=directory.path / "tokenizer.json", model_path=directory.path / "encoder.onnx"
        )
        encoder.embed_tokens([_PROBE_TEXT])  # A corrupt file fails here, not at the first request.
        return encoder

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        """Pickle only the fields, because the cached session cannot be pickled."""
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    @cached_property
    def _session(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        options.log_severity_level = 3
        return onnxruntime.InferenceSession(self.model_path, options, providers=["CPUExecutionProvider"])

    @cached_property
    def _tokenizer(self) -> Any:
        from tokenizers import Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(self.tokenizer_path)
        tokenizer.padding = None
        tokenizer.truncation = Truncation(self.max_tokens)
        return tokenizer.compile()

    def _tokenize_text(self, text: str) -> list[int]:
        # Without special tokens an empty text has no ids, and a model needs at least one.
        return self._tokenizer.encode(text).ids or [0]

    def _run_model(self, batch: list[list[int]]) -> Array:
        ids = np.array(batch, np.int64)
        inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        feed = {node.name: inputs[node.name] for node in self._session.get_inputs()}
        embeddings = self._session.run([self._session.get_outputs()[0].name], feed)[0]
        return embeddings.reshape(*ids.shape, embeddings.shape[2]).astype(np.float32, copy=False)

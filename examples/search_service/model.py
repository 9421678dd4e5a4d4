"""A pretrained sentence encoder."""

import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

Variant = Literal["full", "quantized"]
Vectors = NDArray[np.float32]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"full": "onnx/model.onnx", "quantized": "onnx/model_quantized.onnx"}
DIMENSIONS = 384
MOST_TOKENS = 256  # the rest of a longer text is left out


class Encoder:
    def __init__(self, variant: Variant = "full") -> None:
        """Fetch the model by name, unless it is cached."""
        # Imported here, because the web process imports this module too and needs none of them.
        import onnxruntime  # type: ignore[import-untyped]
        from huggingface_hub import hf_hub_download
        from tokenizers import Tokenizer

        if variant not in FILES:
            raise ValueError(f'variant must be "full" or "quantized", not {variant!r}')
        self.variant = variant
        # Through JSON, since tokenizers 1 has a new interface and transformers needs the old one.
        settings = json.loads(Path(hf_hub_download(REPOSITORY, "tokenizer.json")).read_bytes())
        settings["padding"], settings["truncation"]["max_length"] = None, MOST_TOKENS
        tokenizer: Any = Tokenizer.from_str(json.dumps(settings))
        self._tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer
        options = onnxruntime.SessionOptions()
        # callq sets this variable to the worker's share of the CPUs. onnxruntime does not read it.
        options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or 0)
        self._network = onnxruntime.InferenceSession(
            hf_hub_download(REPOSITORY, FILES[variant]), options, ["CPUExecutionProvider"]
        )

    def embed(self, texts: Sequence[str]) -> Vectors:
        """One row of unit length for each text."""
        if isinstance(texts, str):
            raise TypeError("embed takes a list of texts, not one text")
        sums = [row for group in self._groups(texts) for row in self._run(group).sum(axis=1)]
        return _unit(np.array(sums, np.float32).reshape(-1, DIMENSIONS))

    def embed_tokens(self, text: str) -> Vectors:
        """One row of unit length for each token of the text."""
        (group,) = self._groups([text])
        return _unit(self._run(group)[0])

    def _groups(self, texts: Sequence[str]) -> Iterator[list[list[int]]]:
        """The texts' tokens, divided into native calls.

        An interrupt takes effect only between calls, so none is larger than one long text. The
        quantized model takes one text at a time, or a vector would depend on its neighbours.
        """
        room = MOST_TOKENS if self.variant == "full" else 0
        group: list[list[int]] = []
        for text in texts:
            ids = list(self._tokenizer.encode(text).ids)
            if group and (len(group) + 1) * max(map(len, [*group, ids])) > room:
                yield group
                group = []
            group.append(ids)
        if group:
            yield group

    def _run(self, group: list[list[int]]) -> Vectors:
        """A vector for each token of each text, and zeros beyond a text's end."""
        ids = np.zeros((len(group), max(map(len, group))), np.int64)
        mask = np.zeros_like(ids)
        for row, text in enumerate(group):
            ids[row, : len(text)], mask[row, : len(text)] = text, 1
        inputs = {"input_ids": ids, "attention_mask": mask, "token_type_ids": 0 * ids}
        tokens: Vectors = self._network.run(None, inputs)[0] * mask[..., None]
        return tokens


def _unit(rows: Vectors) -> Vectors:
    scaled: Vectors = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    return scaled

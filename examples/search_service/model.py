"""A pretrained sentence encoder, held by whichever process calls `load`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from onnxruntime import InferenceSession  # type: ignore[import-untyped]
    from tokenizers import CompiledTokenizer

Variant = Literal["full", "quantized"]
Vectors = NDArray[np.float32]

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
FILES = {"full": "onnx/model.onnx", "quantized": "onnx/model_quantized.onnx"}
DIMENSIONS = 384
MOST_TOKENS = 256  # the rest of a longer text is left out


class Model(NamedTuple):
    variant: Variant
    tokenizer: "CompiledTokenizer"
    network: "InferenceSession"


_model: Model | None = None


def load(variant: Variant = "full") -> None:
    """Fetch the model by name, unless it is cached, and make it this process's model."""
    # Imported here, because the web process imports this module too and needs none of them.
    import onnxruntime
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer, Truncation

    global _model
    if variant not in FILES:
        raise ValueError(f'variant must be "full" or "quantized", not {variant!r}')
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.padding, tokenizer.truncation = None, Truncation(max_length=MOST_TOKENS)
    options = onnxruntime.SessionOptions()
    # callq sets this variable to the worker's share of the CPUs, but onnxruntime does not read it.
    options.intra_op_num_threads = int(os.environ.get("OMP_NUM_THREADS", "").split(",")[0] or 0)
    weights = hf_hub_download(REPOSITORY, FILES[variant])
    network = onnxruntime.InferenceSession(weights, options, providers=["CPUExecutionProvider"])
    _model = Model(variant, tokenizer.compile(), network)


def loaded() -> Model:
    if _model is None:
        raise RuntimeError("no model is loaded in this process: call load() first")
    return _model


def embed(texts: Sequence[str]) -> Vectors:
    """One row of unit length for each text."""
    if isinstance(texts, str):
        raise TypeError("embed takes a list of texts, not one text")
    # One native call a text: an interrupt takes effect only between calls, and in a batch the
    # quantized model would give a text a vector that depends on its neighbours.
    return np.array([_embed_one(text) for text in texts], np.float32).reshape(-1, DIMENSIONS)


def _embed_one(text: str) -> Vectors:
    model = loaded()
    ids = np.array([model.tokenizer.encode(text).ids], np.int64)
    inputs = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    vector: Vectors = model.network.run(None, inputs)[0][0].mean(axis=0)
    return vector / np.linalg.norm(vector)

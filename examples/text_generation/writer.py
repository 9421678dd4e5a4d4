"""A small language model, which only the workers load."""

import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import callq


class Writer:
    def __init__(self, name: str) -> None:
        # Imported here, because the web process imports this module too and does not need torch.
        from transformers import AutoModelForCausalLM, AutoTokenizer

        self._tokenizer = AutoTokenizer.from_pretrained(name)
        self._model: Any = AutoModelForCausalLM.from_pretrained(name, dtype="float32")

    def write(self, prompt: str, most_tokens: int) -> Iterator[str]:
        """The reply, in pieces as they are made."""
        from transformers import TextIteratorStreamer

        pieces = TextIteratorStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True)
        stopping = callq.current().stopping
        # Leaving this block waits for the thread, so the next task has the worker to itself.
        with ThreadPoolExecutor(1) as thread:
            writing = thread.submit(self._generate, prompt, most_tokens, pieces, stopping)
            yield from filter(None, pieces)
            writing.result()

    def _generate(
        self, prompt: str, most_tokens: int, pieces: Any, stopping: threading.Event
    ) -> None:
        try:
            inputs: Any = self._tokenizer.apply_chat_template(
                [{"role": "user", "content": prompt}],
                add_generation_prompt=True,
                return_tensors="pt",
            )
            self._model.generate(
                **inputs,
                max_new_tokens=most_tokens,
                streamer=pieces,
                # Stopping a task does not reach its threads. This ends it at the next token.
                stopping_criteria=[lambda *_, **__: stopping.is_set()],
            )
        except BaseException:
            pieces.end()  # or the reader would wait for ever
            raise

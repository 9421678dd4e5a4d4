"""The model that every server in serving.py runs, on one thread."""

MOST_IN_BATCH = 32
NAME = "sentence-transformers/all-MiniLM-L6-v2"


class MiniLM:
    def __init__(self) -> None:
        import torch
        from transformers import AutoModel, AutoTokenizer

        torch.set_num_threads(1)
        self._tokenizer = AutoTokenizer.from_pretrained(NAME)
        self._model = AutoModel.from_pretrained(NAME)

    def embed(self, texts: list[str]) -> list[list[float]]:
        import torch

        inputs = self._tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
        with torch.inference_mode():
            states = self._model(**inputs).last_hidden_state
            sums = (states * inputs["attention_mask"][..., None]).sum(dim=1)
            vectors: list[list[float]] = torch.nn.functional.normalize(sums).tolist()
        return vectors

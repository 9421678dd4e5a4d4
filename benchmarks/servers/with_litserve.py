"""MiniLM behind LitServe. Takes the milliseconds to wait for a fuller batch, and `--port N`."""

import sys

import litserve
from minilm import MOST_IN_BATCH, MiniLM


class Embed(litserve.LitAPI):
    def setup(self, device: str) -> None:
        self.model = MiniLM()

    def decode_request(self, request: dict[str, str]) -> str:
        return request["text"]

    def predict(self, texts: list[str]) -> list[list[float]]:
        return self.model.embed(texts)

    def encode_response(self, vector: list[float]) -> dict[str, list[float]]:
        return {"vector": vector}


if __name__ == "__main__":
    wait, port = int(sys.argv[1]), int(sys.argv[-1])
    api = Embed(max_batch_size=MOST_IN_BATCH, batch_timeout=wait / 1000, api_path="/embed")
    server = litserve.LitServer(api, accelerator="cpu", workers_per_device=1)
    server.run("127.0.0.1", port, log_level="warning", generate_client_file=False)

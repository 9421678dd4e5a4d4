"""MiniLM behind mosec. Takes the milliseconds to wait for a fuller batch, and `--port N`."""

import sys

import mosec
from minilm import MOST_IN_BATCH, MiniLM


class Embed(mosec.Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = MiniLM()

    def forward(self, requests: list[dict[str, str]]) -> list[dict[str, list[float]]]:
        return [{"vector": each} for each in self.model.embed([r["text"] for r in requests])]


if __name__ == "__main__":
    wait = int(sys.argv.pop(1))
    # It reads the port and its other settings from the command line.
    sys.argv += "--address", "127.0.0.1", "--timeout", "30000"
    server = mosec.Server()
    server.append_worker(Embed, max_batch_size=MOST_IN_BATCH, max_wait_time=wait, route="/embed")
    server.run()

"""The dashboard, and the metrics for Prometheus."""

import base64
import hashlib
import re
from collections.abc import Iterator
from dataclasses import asdict
from importlib import resources

from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from callq.jobs.records import STATES, JobInfo, Stats
from callq.jobs.server.gateway import Gateway

_DEAD_SHOWN = 20


def monitor_routes(gateway: Gateway) -> list[web.RouteDef]:
    page = resources.files("callq.jobs.server").joinpath("dashboard.html").read_text("utf-8")
    policy = {"Content-Security-Policy": _policy(page)}

    async def dashboard(request: web.Request) -> web.Response:
        return web.Response(text=page, content_type="text/html", headers=policy)

    async def status(request: web.Request) -> web.Response:
        queues = [
            {
                "name": name,
                **asdict(stats),
                "dead_jobs": await dead_jobs(name) if stats.dead else [],
            }
            for name, stats in (await all_stats()).items()
        ]
        return web.json_response({"store": str(gateway.address), "queues": queues})

    async def metrics(request: web.Request) -> web.Response:
        body = generate_latest(_Metrics(await all_stats()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def all_stats() -> dict[str, Stats]:
        names = sorted(await gateway.call("queues"))
        return {name: Stats(*await gateway.call("stats", name)) for name in names}

    async def dead_jobs(name: str) -> list[dict[str, object]]:
        jobs = [JobInfo(*row) for row in await gateway.call("jobs", name, "dead", _DEAD_SHOWN)]
        return [{"id": job.id, "attempts": job.attempts, "error": job.errors[-1]} for job in jobs]

    return [web.get("/", dashboard), web.get("/status", status), web.get("/metrics", metrics)]


def _policy(page: str) -> str:
    """Let the page run its own script and style, and nothing else."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, content in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join(rules)


class _Metrics(Collector):
    def __init__(self, queues: dict[str, Stats]) -> None:
        self._queues = queues

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("callq_jobs", "Jobs in each state.", labels=["queue", "state"])
        done = CounterMetricFamily("callq_jobs_done", "Jobs finished.", labels=["queue"])
        wait = GaugeMetricFamily(
            "callq_oldest_wait_seconds", "Age of the oldest waiting job.", labels=["queue"]
        )
        for name, stats in self._queues.items():
            for state in STATES:
                jobs.add_metric([name, state], getattr(stats, state))
            done.add_metric([name], stats.done)
            wait.add_metric([name], stats.oldest_wait)
        yield from (jobs, done, wait)

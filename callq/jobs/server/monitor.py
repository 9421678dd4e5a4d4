"""The status page and its data, and the metrics for Prometheus."""

import asyncio
import base64
import hashlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import asdict
from importlib import resources

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from callq.jobs import checks
from callq.jobs.errors import StoreError
from callq.jobs.operations import GetStats, Inspect, ListJobs, ListQueues
from callq.jobs.records import STATES, JobInfo, Stats
from callq.jobs.server.gateway import Gateway
from callq.jobs.server.guards import parsing

_DEAD_PER_PAGE = 20
# Shorter than the page's timeout, so that the page can tell a silent store from a silent server.
_STORE_TIMEOUT = 5


def monitor_routes(gateway: Gateway) -> list[web.RouteDef]:
    html, policy = _assemble_page()

    async def page(request: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": policy}
        return web.Response(text=html, content_type="text/html", headers=headers)

    async def status(request: web.Request) -> object:
        queues = [{"name": name, **asdict(stats)} for name, stats in (await all_stats()).items()]
        return {"store": str(gateway.address), "queues": queues}

    async def dead_jobs(request: web.Request) -> object:
        with parsing("?queue=NAME&skip=N"):
            queue = checks.name(request.query.get("queue"), "queue")
            skip = checks.count(int(request.query.get("skip", 0)), "skip")
        jobs = await gateway.run(ListJobs(queue, "dead", _DEAD_PER_PAGE, skip), wait_for_lock=False)
        return {"jobs": [_summary(job.info()) for job in jobs], "page_size": _DEAD_PER_PAGE}

    async def failures(request: web.Request) -> object:
        with parsing("?queue=NAME&id=ID"):
            queue, job_id = (checks.name(request.query.get(key), key) for key in ("queue", "id"))
        job = await gateway.run(Inspect(queue, job_id), wait_for_lock=False)
        found = job.info().failures if job else []
        return {"failures": [asdict(each) | {"headline": each.headline} for each in found]}

    async def metrics(request: web.Request) -> web.Response:
        body = generate_latest(_Metrics(await all_stats()))
        return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})

    async def all_stats() -> dict[str, Stats]:
        names = await gateway.run(ListQueues(), wait_for_lock=False)
        found = {
            name: await gateway.run(GetStats(name), wait_for_lock=False) for name in sorted(names)
        }
        return {name: stats for name, stats in found.items() if stats}

    def as_json(fetch: Callable[[web.Request], Awaitable[object]]) -> Handler:
        async def handle(request: web.Request) -> web.Response:
            try:
                async with asyncio.timeout(_STORE_TIMEOUT):
                    return web.json_response(await fetch(request))
            except (StoreError, TimeoutError) as error:
                problem = {"store": str(gateway.address), "error": str(error) or "no answer"}
                return web.json_response(problem, status=503)

        return handle

    return [
        web.get("/", page),
        web.get("/status", as_json(status)),
        web.get("/status/dead", as_json(dead_jobs)),
        web.get("/status/failures", as_json(failures)),
        web.get("/metrics", metrics),
    ]


def _summary(job: JobInfo) -> dict[str, object]:
    last = job.failures[-1]
    return {"id": job.id, "attempts": job.attempts, "error": last.headline, "time": last.time}


def _assemble_page() -> tuple[str, str]:
    """The page with its style and script inside, and a policy that lets nothing else run."""
    folder = resources.files("callq.jobs.server") / "page"
    html = (folder / "page.html").read_text("utf-8")
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:", "frame-ancestors 'none'"]
    for tag, file in [("style", "page.css"), ("script", "page.js")]:
        content = (folder / file).read_text("utf-8")
        html = html.replace(f"<{tag}></{tag}>", f"<{tag}>{content}</{tag}>")
        digest = base64.b64encode(hashlib.sha256(content.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return html, "; ".join(rules)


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

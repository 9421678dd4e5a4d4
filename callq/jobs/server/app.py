"""Putting the server together, and running it until a signal."""

import asyncio
import logging
import signal
import sys
from contextlib import AsyncExitStack

from aiohttp import web

from callq.errors import CallqError
from callq.jobs.server import guards
from callq.jobs.server.config import ServerSettings
from callq.jobs.server.gateway import Gateway
from callq.jobs.server.monitor import monitor_routes
from callq.jobs.server.native import native_routes
from callq.jobs.server.traffic import Traffic
from callq.jobs.server.zaku import ZakuRoutes
from callq.jobs.signals import STOP_SIGNALS


def serve(settings: ServerSettings) -> None:
    logging.getLogger("aiohttp.server").addFilter(guards.without_traceback)
    asyncio.run(_serve(settings))


async def _serve(settings: ServerSettings) -> None:
    tls, stop = settings.tls(), asyncio.Event()
    loop = asyncio.get_running_loop()
    for number in STOP_SIGNALS:
        # Windows' event loop takes no signal handlers, but a signal wakes it.
        if sys.platform == "win32":
            signal.signal(number, lambda *_: loop.call_soon_threadsafe(stop.set))
        else:
            loop.add_signal_handler(number, stop.set)
    async with AsyncExitStack() as cleanup:
        gateway = await cleanup.enter_async_context(Gateway(settings.store))
        runner = web.AppRunner(
            _application(settings, gateway),
            handler_cancellation=True,  # A subscriber that disconnects must be unsubscribed.
            shutdown_timeout=1,
            auto_decompress=False,
            max_line_size=32_768,  # The status page puts a queue's name and a job's id in a URL.
            access_log=logging.getLogger("callq.server"),
            access_log_format='%a "%r" %s %b %Tfs',
        )
        await runner.setup()
        cleanup.push_async_callback(runner.cleanup)
        try:
            await web.TCPSite(
                runner, settings.host, settings.port, ssl_context=tls, backlog=1024
            ).start()
        except (OSError, OverflowError, UnicodeError) as error:
            raise CallqError(
                f"cannot listen on {settings.host}:{settings.port}: {error}"
            ) from error
        host = f"[{settings.host}]" if ":" in settings.host else settings.host
        url = f"{'https' if tls else 'http'}://{host}:{runner.addresses[0][1]}"
        print(f"Serving {settings.store} at {url}", flush=True)
        await stop.wait()


def _application(settings: ServerSettings, gateway: Gateway) -> web.Application:
    application = web.Application(
        client_max_size=settings.max_request,
        middlewares=[guards.admission(settings), guards.explain_store_errors],
    )
    traffic = Traffic(settings.max_request)
    application.add_routes(native_routes(gateway, traffic))
    application.add_routes(ZakuRoutes(gateway, traffic).routes())
    application.add_routes(monitor_routes(gateway))
    return application

"""Each pool behind one small interface. Importing this imports no pool."""

from collections.abc import Callable, Iterable
from operator import methodcaller
from typing import Any, NamedTuple

WORKERS = 2


class Adapter(NamedTuple):
    submit: Callable[..., Any]  # fn, *args
    result: Callable[[Any], Any]
    map: Callable[[Any, Iterable[Any]], Iterable[Any]]
    close: Callable[[], Any]
    share: Callable[[Any], Any] = lambda value: value
    lambdas: bool = True
    executor: Any = None


def _executor(executor: Any, **more: Any) -> Adapter:
    return Adapter(
        executor.submit,
        methodcaller("result"),
        executor.map,
        executor.shutdown,
        executor=executor,
        **more,
    )


def open_pool(name: str) -> Adapter:
    if name in ("subprocess", "zmq"):
        import callq

        queue = callq.TaskQueue(WORKERS, backend=name)
        return _executor(queue, share=queue.share)
    if name == "ProcessPoolExecutor":
        from concurrent.futures import ProcessPoolExecutor

        return _executor(ProcessPoolExecutor(WORKERS), lambdas=False)
    if name == "loky":
        import loky

        return _executor(loky.get_reusable_executor(WORKERS))
    return {"Pool": _multiprocessing, "pebble": _pebble, "Dask": _dask}[name]()


def _multiprocessing() -> Adapter:
    import multiprocessing

    pool = multiprocessing.Pool(WORKERS)
    return Adapter(
        lambda fn, *args: pool.apply_async(fn, args),
        methodcaller("get"),
        pool.map,
        pool.terminate,
        lambdas=False,
    )


def _pebble() -> Adapter:
    import pebble

    pool = pebble.ProcessPool(WORKERS)
    return Adapter(
        lambda fn, *args: pool.schedule(fn, args),
        methodcaller("result"),
        lambda fn, items: pool.map(fn, items).result(),
        lambda: (pool.stop(), pool.join()),
        lambdas=False,
    )


def _dask() -> Adapter:
    from distributed import Client, LocalCluster

    cluster = LocalCluster(
        n_workers=WORKERS,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        silence_logs=50,
    )
    client = Client(cluster)
    return Adapter(
        lambda fn, *args: client.submit(fn, *args, pure=False),
        methodcaller("result"),
        lambda fn, items: client.gather(client.map(fn, items, pure=False)),
        lambda: (client.close(), cluster.close()),
        share=lambda value: client.scatter(value, broadcast=True, hash=False),
    )

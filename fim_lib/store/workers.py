"""Where jobs run: in this process, on every local core, or on a Dask cluster."""

import os
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

from joblib.externals.loky import ProcessPoolExecutor

from fim_lib.store import fingerprint

Submit = Callable[..., Future]


def _here(function: Callable, *arguments: Any) -> Future:
    future: Future = Future()
    future.set_result(function(*arguments))
    return future


def _end_with(parent: int) -> None:
    """Stop this worker if its parent is killed, as nobody would take its results."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _if_same_code(library: str, function: Callable, *arguments: Any) -> Any:
    if library != fingerprint.LIBRARY_AS_IMPORTED:
        raise RuntimeError("a worker's fim_lib differs from the client's: install the same source")
    return function(*arguments)


@contextmanager
def pool(workers: int, cluster: str | None) -> Iterator[tuple[Submit, Callable[[], int]]]:
    """A function that submits a call, and one that says how many calls can run at once."""
    if cluster:
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError('a cluster needs Dask: pip install ".[cluster]"') from error
        with Client(cluster, set_as_default=False) as client:
            remote = client.get_executor(pure=False)
            yield (
                lambda *call: remote.submit(_if_same_code, fingerprint.LIBRARY_AS_IMPORTED, *call),
                lambda: max(1, sum(client.nthreads().values())),
            )
    elif workers == 1:
        yield _here, lambda: 1
    else:
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        local = ProcessPoolExecutor(
            workers, initializer=_end_with, initargs=(os.getpid(),), env=threads
        )
        try:
            yield local.submit, lambda: workers
        finally:
            local.shutdown(kill_workers=True)

"""Where jobs run: in this process, on every local core, or on a Dask cluster."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import cloudpickle
from joblib.externals.loky import ProcessPoolExecutor

from fim_lib.store import fingerprint

Submit = Callable[[Callable[[], Any], Iterable[str]], Future]


def here(call: Callable[[], Any], modules: Iterable[str] = ()) -> Future:
    """Make a call in this process."""
    future: Future = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


def _end_with(parent: int) -> None:
    """Leave Ctrl-C to the parent, and stop if it is killed, as nobody would take the results."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _receive(library: dict[str, str], call: bytes) -> Any:
    if library != fingerprint.library():
        raise RuntimeError("a worker's fim_lib differs from the client's: install the same source")
    try:
        return cloudpickle.loads(call)()
    except Exception as error:  # Dask waits for ever on an error that it cannot pickle.
        failure = repr(error)
    raise RuntimeError(failure)


def _send(executor: Any, library: dict, call: Callable[[], Any], modules: Iterable[str]) -> Future:
    """Send a call with the user's code as it is loaded here, whatever the worker's disk holds."""
    with ExitStack() as undo:
        for name in set(modules) - cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(sys.modules[name])
            undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        packed = here(partial(cloudpickle.dumps, call))
    return packed if packed.exception() else executor.submit(_receive, library, packed.result())


@contextmanager
def pool(workers: int, cluster: str | None) -> Iterator[tuple[Submit, Callable[[], int]]]:
    """A function that submits a call, and one that says how many calls can run at once."""
    library = fingerprint.library()
    if cluster:
        try:
            from distributed import Client
        except ImportError as error:
            raise ImportError('a cluster needs Dask: pip install ".[cluster]"') from error
        with Client(cluster, set_as_default=False) as client:
            remote = partial(_send, client.get_executor(pure=False), library)
            remote(int, ()).result()  # A cluster with other source is refused before any work.
            yield remote, lambda: max(1, sum(client.nthreads().values()))
    elif workers == 1:
        yield here, lambda: 1
    elif any("+" in digest for digest in library.values()):
        raise RuntimeError("fim_lib was edited after it was imported: restart Python or the kernel")
    else:
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        local = ProcessPoolExecutor(
            workers, initializer=_end_with, initargs=(os.getpid(),), env=threads
        )
        try:
            yield partial(_send, local, library), lambda: workers
        finally:
            local.shutdown(kill_workers=True)

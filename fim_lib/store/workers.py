"""Where a call runs: in this process, on every local core, or on a Dask cluster."""

import _thread
import os
import signal
import site
import sys
import sysconfig
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from inspect import ismodule
from typing import Any

import cloudpickle
from joblib.externals.loky import ProcessPoolExecutor

from fim_lib.store.code import library
from fim_lib.store.progress import on_interrupt


def here(call: Callable[[], Any]) -> Future:
    """Make a call in this process."""
    future: Future = Future()
    try:
        future.set_result(call())
    except Exception as error:
        future.set_exception(error)
    return future


def _end_with(parent: int) -> None:
    """Stop if the parent is killed, as nobody would take the results."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _receive(code: dict[str, str], call: bytes) -> Any:
    if code != library():
        raise RuntimeError("a worker's fim_lib differs from the one that was imported here")
    if (done := here(lambda: cloudpickle.loads(call)())).exception():
        raise RuntimeError(repr(done.exception()))  # Dask hangs on one that it cannot pickle.
    return done.result()


def _send(executor: Any, call: Callable[[], Any]) -> Future:
    """Send a call with the user's modules as they are loaded here, whatever a worker's disk holds."""
    installed = sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()
    files = {name: vars(one).get("__file__") for name, one in sys.modules.items() if ismodule(one)}
    own = {name for name, file in files.items() if file and not file.startswith(installed)}
    with ExitStack() as undo:
        for name in own - cloudpickle.list_registry_pickle_by_value():
            if not name.startswith(("fim_lib", "__")):
                cloudpickle.register_pickle_by_value(sys.modules[name])
                undo.callback(cloudpickle.unregister_pickle_by_value, sys.modules[name])
        packed = here(partial(cloudpickle.dumps, call))
    return packed if packed.exception() else executor.submit(_receive, library(), packed.result())


@contextmanager
def pool(workers: int, cluster: str | None) -> Iterator[tuple[Callable, Callable[[], int]]]:
    """A function that submits a call, and one that says how many calls can run at once."""
    if cluster:
        from distributed import Client  # pip install ".[cluster]"

        with Client(cluster, set_as_default=False) as client:
            remote = partial(_send, client.get_executor(pure=False))
            remote(int).result()  # A cluster with other source is refused before any work.
            yield remote, lambda: max(1, sum(client.nthreads().values()))
    elif workers == 1:
        yield here, lambda: 1
    else:
        threads = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
        watch = partial(_thread.start_new_thread, _end_with, (os.getpid(),))
        local = ProcessPoolExecutor(workers, initializer=watch, env=threads)
        try:
            with on_interrupt(signal.SIG_IGN):  # The workers start now, and so leave Ctrl-C to us.
                local.submit(int)
            yield partial(_send, local), lambda: workers
        finally:
            local.shutdown(kill_workers=True)

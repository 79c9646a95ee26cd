"""Where and how a function of tensors runs: eagerly, traced, compiled, or as a CUDA graph.

Nothing here knows what the function computes, so every way runs the same definition.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx

from fim_lib.learning.settings import Training

TRACE_FROM, COMPILE_FROM = 150, 2500  # updates in a run, from which each repays its start-up
GROUP = 5  # runs whose compiled update fits in the cache; one compilation serves all multiples
VIEWS = {f"aten.{name}.default" for name in ("detach", "expand", "view", "_unsafe_view")}
COMPILER: dict[str, Any] = {
    "deterministic": True,  # With the next, or Adam's powers are computed anew for every weight.
    "realize_reads_threshold": 0,
    "pattern_matcher": False,  # It would move each bias out of a fused loop and into BLAS.
    "cpp.use_decompose_tanh": True,
}
_compiled: dict[str, Callable[..., Any]] = {}


def choose_device(device: str) -> torch.device:
    """ "auto" is a CUDA GPU if there is one, and the CPU otherwise."""
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    if device.partition(":")[0] not in ("cpu", "cuda"):
        raise ValueError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}")
    if device != "cpu" and not torch.cuda.is_available():
        raise ValueError(f"device={device!r}, but torch finds no CUDA GPU")
    return torch.device(device)


def choose_execution(training: Training, device: torch.device) -> str:
    """From the settings alone, so that neither the stack nor a checkpoint changes a run."""
    updates = training.episodes * training.updates_per_episode
    if training.execution != "auto":
        return training.execution
    if updates >= COMPILE_FROM:
        return "compiled"
    return "traced" if updates >= TRACE_FROM or device.type == "cuda" else "eager"


def seconds_per_stack(training: Training) -> float:
    """A rough cost on a GPU, where the number of kernels counts and the number of runs hardly."""
    episode = training.steps_per_episode * 4e-4 + training.updates_per_episode * 8e-4
    return training.episodes * episode


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    """Use this many threads within."""
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def flushed_denormals() -> Iterator[None]:
    """Adam's moments for idle units decay into denormal numbers, which many CPUs handle slowly."""
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(False)


def trace(
    function: Callable[..., Any], example: Sequence[Tensor], own: bool, stacked: bool = False
) -> GraphModule | None:
    """The tensor operations of `function`, less repeated and idle ones, or None if they can vary.

    Tracing uses tensors without values, so it changes nothing and reading a value is an error.
    A `stacked` example has an axis of runs, and the trace takes all of them at once.
    A user's `own` code is traced twice, to catch a counter or a random number from Python.
    """
    record = partial(make_fx, tracing_mode="fake")
    try:
        one = [tensor[0] for tensor in example] if stacked else example
        first, *again = (record(lambda *tensors: function(*tensors))(*one) for _ in range(1 + own))
        if any(_identity(other) != _identity(first) for other in again):
            raise ValueError("it computes something else each time")
        pure = torch.func.functionalize(first)
        module = record(torch.vmap(pure, randomness="different") if stacked else pure)(*example)
    except Exception as error:  # Whatever is wrong with the function itself shows when it runs.
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
        warnings.warn(f"training runs eagerly, as tracing failed ({reason})", stacklevel=2)
        return None
    earlier: dict[str, torch.fx.Node] = {}
    for node in module.graph.nodes:
        random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
        if str(node.target) in VIEWS and node.meta["val"].shape == node.args[0].meta["val"].shape:
            node.replace_all_uses_with(node.args[0])
        elif not (random or node.is_impure()):
            same = earlier.setdefault(repr((node.target, node.args, node.kwargs)), node)
            node.replace_all_uses_with(same)
    module.graph.eliminate_dead_code()
    module.recompile()
    return module


def _identity(module: GraphModule) -> str:
    """All that a trace computes: its operations, their shapes and its constants."""
    constants = [getattr(module, n.target).tolist() for n in module.graph.find_nodes(op="get_attr")]
    return module.print_readable(print_output=False, include_device=True) + repr(constants)


def compile_trace(module: GraphModule, example: Sequence[Tensor]) -> Callable[..., Any]:
    """A trace as machine code, kept under what it computes: an edited loss is compiled anew."""
    key = _identity(module)
    if key not in _compiled:
        cuda = [example[0].device] if example[0].is_cuda else []
        copies = module.graph.find_nodes(op="call_function", target=torch.ops.aten.copy_.default)
        written = {node.args[0] for node in copies}  # A trial call compiles, on copies of these.
        inputs = zip(module.graph.find_nodes(op="placeholder"), example, strict=True)
        try:
            options = COMPILER | {"cpp_wrapper": not cuda}  # No Python between the kernels.
            compiled = torch.compile(module, fullgraph=True, dynamic=False, options=options)
            with torch.random.fork_rng(cuda):
                compiled(*(x.clone() if node in written else x for node, x in inputs))
        except Exception as error:
            reason = str(error).splitlines()[0][:200]
            warnings.warn(f"training runs uncompiled, and so slower ({reason})", stacklevel=2)
            return module
        _compiled[key] = compiled
    return _compiled[key]


class Graphed:
    """A function of tensors captured once as a CUDA graph, so that a later call is one launch.

    Its arguments are copied in before every replay, and its result is overwritten by the next.
    The warm-up that capture needs is the first three real calls.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.calls = function, 0

    def __call__(self, *arguments: Tensor) -> Any:
        self.calls += 1
        with torch.cuda.device(arguments[0].device):
            if self.calls <= 3:
                side = torch.cuda.Stream()
                side.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(side):
                    result = self.function(*arguments)
                torch.cuda.synchronize()
                return result
            if self.calls == 4:
                self.kept = [argument.clone() for argument in arguments]
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.result = self.function(*self.kept)
            for kept, new in zip(self.kept, arguments, strict=True):
                kept.copy_(new)
            self.graph.replay()
            return self.result


class OverRuns:
    """One run's `function(*state, *arguments)` for every run, changing `state` in place.

    All tensors have the runs first. The first call settles how it is executed.
    """

    def __init__(
        self, function: Callable[..., Tensor], state: Sequence[Tensor], execution: str, own: bool
    ) -> None:
        self.function, self.state, self.execution, self.own = function, state, execution, own
        self.calls: list[Callable[..., Tensor]] = []
        runs, in_groups = len(state[0]), execution == "compiled" and not state[0].is_cuda
        self.together = GROUP if in_groups and runs % GROUP == 0 else runs

    def __call__(self, *arguments: Tensor) -> Tensor:
        groups = list(zip(*(x.contiguous().split(self.together) for x in arguments), strict=True))
        self.calls = self.calls or self._prepare(groups[0])
        return torch.cat([call(*group) for call, group in zip(self.calls, groups, strict=True)])

    def _prepare(self, arguments: Sequence[Tensor]) -> list[Callable[..., Tensor]]:
        split = ([x.detach() for x in whole.split(self.together)] for whole in self.state)
        states = list(zip(*split, strict=True))
        example = [*states[0], *arguments]
        module = self.execution != "eager" and trace(self.function, example, self.own, stacked=True)
        if not module:
            return [partial(self._run_by_run, *state) for state in states]
        fast = compile_trace(module, example) if self.execution == "compiled" else module
        bound = [partial(fast, *state) for state in states]
        return [Graphed(bound[0])] if example[0].is_cuda else [*bound]

    def _run_by_run(self, *tensors: Tensor) -> Tensor:
        return torch.stack([self.function(*run) for run in zip(*tensors, strict=True)])

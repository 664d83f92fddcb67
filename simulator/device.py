"""What ATen's ops and Triton's kernels share: the runtime's state, the log of launches, and CUDA graphs."""

import collections
import contextlib
import ctypes
import math
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._dynamo import eval_frame
from torch._dynamo.types import FrameAction, FrameExecStrategy

import simulator


class _State:
    """The globals of runtime.c: waits, to_host_bytes, capturing, execute, poison, capability, shared_bytes."""

    def __getattr__(self, name: str) -> int:
        return ctypes.c_long.in_dll(simulator.runtime(), name).value

    def __setattr__(self, name: str, value: int) -> None:
        ctypes.c_long.in_dll(simulator.runtime(), name).value = value


class Operand(NamedTuple):
    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    bytes: int  # of its distinct elements


class Launch(NamedTuple):
    name: str
    thread: str
    operands: list[Operand]


state = _State()
log: list[Launch] = []  # every ATen op and Triton kernel that the host has launched
_graphs: dict[int, list[Callable[[], object]]] = collections.defaultdict(list)
_lock = threading.RLock()


def hide_from_dynamo(function: Callable[..., Any]) -> None:
    eval_frame.set_code_exec_strategy(function.__code__, FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP))


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """The device's own work, which no mode, autocast or autograd sees."""
    with (
        _lock,
        torch._C.DisableTorchFunction(),
        torch._C._DisableTorchDispatch(),
        torch._C._DisableAutocast(),
        torch.no_grad(),
    ):
        yield


def submit(work: Callable[[], object]) -> None:
    if state.capturing:
        _graphs[state.capturing].append(work)
    elif state.execute:
        work()


@ctypes.CFUNCTYPE(None, ctypes.c_long)
def _replay(graph: int) -> None:
    with unseen():
        for work in _graphs[graph] if state.execute else ():
            work()


ctypes.c_void_p.in_dll(simulator.runtime(), "replay").value = ctypes.cast(_replay, ctypes.c_void_p).value
hide_from_dynamo(submit)


def on_host(tensor: Tensor) -> Tensor:
    """The same address as a CPU tensor, which like a launch keeps nothing alive."""
    if not tensor.is_cuda:
        return tensor.detach()
    storage = tensor.untyped_storage()
    memory = torch._C._construct_storage_from_data_pointer(storage.data_ptr(), torch.device("cpu"), storage.nbytes())
    alias = torch.empty(0, dtype=tensor.dtype, device="cpu")
    return alias.set_(memory, tensor.storage_offset(), tensor.shape, tensor.stride())


def note(name: str, tensors: Iterable[tuple[str, Tensor]]) -> None:
    def size(item: Tensor) -> int:
        return item.element_size() * math.prod(n for n, step in zip(item.shape, item.stride(), strict=True) if step)

    once = {(key, item.data_ptr()): item for key, item in tensors}
    operands = [Operand(key, tuple(item.shape), item.dtype, size(item)) for (key, _), item in once.items()]
    log.append(Launch(name, threading.current_thread().name, operands))

"""A Triton driver that checks each launch against the compiled kernel, and then interprets the kernel's source."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
import triton.language as tl
from torch._inductor import config
from torch.utils._pytree import tree_leaves, tree_map_only
from triton.backends.driver import GPUDriver
from triton.backends.nvidia.driver import CudaDriver
from triton.language.extra import libdevice
from triton.runtime import interpreter

from mhc_compile.kernels.triton.interpreter import repaired
from simulator.device import hide_from_dynamo, note, on_host, state, submit, unseen

_interpreted = functools.cache(interpreter.InterpretedFunction)


def _elementwise(function: Callable[..., torch.Tensor]) -> Callable[..., Any]:
    def apply(*given: Any, **_: Any) -> Any:
        operands = [item if isinstance(item, tl.tensor) else tl.full((), item, tl.float32) for item in given]
        data = np.ascontiguousarray(function(*(torch.from_numpy(np.array(item.handle.data)) for item in operands)))
        like = max(operands, key=lambda item: len(item.shape))
        dtype = tl.int1 if data.dtype == bool else like.dtype
        return tl.tensor(
            interpreter.TensorHandle(data, dtype), tl.block_type(dtype, like.shape) if like.shape else dtype
        )

    return apply


_LIBDEVICE: dict[str, Any] = {
    name: _elementwise(getattr(torch, name))
    for name in (
        *("tanh", "rsqrt", "sqrt", "exp", "exp2", "log", "log2", "log1p", "expm1", "erf", "sin", "cos", "pow"),
        *("floor", "ceil", "trunc", "isnan", "isinf"),
    )
}


def _assembly(text: str, constraints: str, args: Sequence[Any], *rest: Any, **_: Any) -> Any:
    if not text.startswith("cvt.rn.bf16x2.f32"):
        raise NotImplementedError(f"The simulator does not know the instruction {text}")
    return args[0].to(tl.bfloat16).to(tl.float32)


def _call(jitted: Any, *args: Any, **kwargs: Any) -> Any:
    return _interpreted(jitted.fn)(*args, **kwargs)


def interpret(function: Any, grid: tuple[int, ...], arguments: Sequence[Any]) -> None:
    """Run a jitted function on CPU tensors. Tests wrap this to plant the faults of a compiler."""
    executor = interpreter.GridExecutor(_interpreted(function.fn).rewrite(), function.arg_names, grid)
    executor._init_args_hst, executor._restore_args_dev = lambda *given: given, lambda *_: None
    methods: dict[str, Any] = {
        name: functools.partialmethod(functools.partial(_call, item))
        for name, item in vars(tl.tensor).items()
        if isinstance(item, triton.JITFunction)
    }
    scope = function.fn.__globals__
    imported = {name: item for name, item in _LIBDEVICE.items() if scope.get(name) is getattr(libdevice, name)}
    with (
        mock.patch.dict(scope, imported),
        repaired(),
        np.errstate(all="ignore"),
        mock.patch.object(triton.JITFunction, "__call__", _call),
        mock.patch.multiple(libdevice, **_LIBDEVICE),
        mock.patch.object(tl, "inline_asm_elementwise", _assembly),
        mock.patch.multiple(tl.tensor, **methods) if methods else contextlib.nullcontext(),
    ):
        executor(*arguments)


def _require(holds: object, fault: str) -> None:
    if not holds:
        raise RuntimeError(f"CUDA error (simulated): {fault}")


class _Launcher:
    def __init__(self, source: Any, metadata: Any) -> None:
        self.source, self.name, self.device = source, metadata.name, torch.cuda.current_device()

    def __call__(self, x: int, y: int, z: int, stream: int, *rest: Any) -> None:
        source, name, arguments = self.source, self.name, rest[5:]  # after the handle, the metadata and the hooks

        def at(path: Sequence[int]) -> Any:
            return functools.reduce(operator.getitem, path, arguments)

        with unseen():
            named = zip(source.fn.arg_names, arguments, strict=False)
            tensors = [(key, item) for key, given in named for item in tree_leaves(given) if torch.is_tensor(item)]
            here = torch.device("cuda", torch.cuda.current_device())
            _require(here.index == self.device, f"{name} was loaded on cuda:{self.device}, and launched on {here}")
            _require(stream == torch.cuda.current_stream().cuda_stream, f"{name} is not on the current stream")
            _require(y < 65536 and z < 65536, f"{name} has the grid {x, y, z}")
            for key, item in tensors:
                _require(item.device == here, f"illegal address: {name} runs on {here}, its {key} is on {item.device}")
            for path, attributes in source.attrs.items():
                value = at(path).data_ptr() if torch.is_tensor(at(path)) else at(path)
                for kind, multiple in attributes:
                    _require(kind != "tt.divisibility" or value % multiple == 0, f"misaligned: {name}'s {path}")
            for path, constant in source.constants.items():
                constant = getattr(constant, "value", constant)
                _require(at(path) == constant, f"{name} was compiled for {constant!r} at {path}")
            note(name, tensors)
            if x * y * z:
                submit(
                    functools.partial(interpret, source.fn, (x, y, z), tree_map_only(torch.Tensor, on_host, arguments))
                )


class _Utilities:
    def get_device_properties(self, device: int) -> dict[str, int]:
        sizes = {"multiprocessor_count": 132, "max_num_regs": 65536, "warpSize": 32, "mem_bus_width": 5120}
        return {"max_shared_mem": state.shared_bytes, "sm_clock_rate": 1980000, "mem_clock_rate": 2619000, **sizes}

    def load_binary(self, name: str, binary: bytes, shared: int, device: int) -> tuple[object, ...]:
        """The module, the function, its registers, its spills and its most threads."""
        return object(), 1, 32, 0, 1024

    def unload_module(self, module: object) -> None:
        pass


class _Driver(CudaDriver):
    def __init__(self) -> None:
        self.utils, self.launcher_cls = _Utilities(), _Launcher
        GPUDriver.__init__(self)


def install() -> None:
    hide_from_dynamo(_Launcher.__call__)
    triton.runtime.driver.set_active(_Driver())
    config.triton.autotune_pointwise = config.shape_padding = config.dynamic_scale_rblock = False
    config.deterministic = True  # nothing is chosen by timing

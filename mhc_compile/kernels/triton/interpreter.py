"""Repairs to Triton's interpreter, in force only while one of this package's kernels runs in it.

As shipped, it truncates where a GPU rounds to bfloat16, runs a TF32 dot in full precision and, in
Triton 3.6, cannot loop to a runtime bound under NumPy 2.4. The kernels do no arithmetic in bfloat16,
so repairing the casts is enough.
"""

import contextlib
import dataclasses
import threading
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_Builder: Any = interpreter.InterpreterBuilder
_cast, _dot = _Builder.cast_impl, _Builder.create_dot
_patch_language, _patch_tensor = interpreter._patch_lang, interpreter._patch_lang_tensor
# Overflow checks report nothing outside debug mode, yet cost more than the arithmetic that they check.
_options = dataclasses.replace(interpreter.interpreter_builder.options, sanitize_overflow=False)
_TF32_BITS = np.uint32(0xFFFFE000)
_one_at_a_time = threading.RLock()  # the interpreter and these patches belong to the process


def _rounding_cast(builder: Any, source: Any, target: Any) -> Any:
    if (source.dtype.scalar, target.scalar) == (tl.bfloat16, tl.float32):
        return interpreter.TensorHandle((source.data.astype(np.uint32) << 16).view(np.float32), tl.float32)
    if (source.dtype.scalar, target.scalar) == (tl.float32, tl.bfloat16):
        bits = torch.from_numpy(source.data.copy()).bfloat16().view(torch.uint16)
        return interpreter.TensorHandle(bits.numpy(), tl.bfloat16)
    return _cast(builder, source, target)


def _truncating_dot(builder: Any, left: Any, right: Any, total: Any, precision: Any, *rest: Any) -> Any:
    if left.dtype.scalar == tl.bfloat16:  # in another library's kernel, on the simulator
        left, right = (_rounding_cast(builder, side, tl.float32) for side in (left, right))
    elif precision.name == "TF32" and left.dtype.scalar == tl.float32:
        left, right = (
            interpreter.TensorHandle((side.data.view(np.uint32) & _TF32_BITS).view(np.float32), tl.float32)
            for side in (left, right)
        )
    return _dot(builder, left, right, total, precision, *rest)


def _patch_tensor_index(tensor: Any, scope: Any) -> None:
    _patch_tensor(tensor, scope)
    scope.set_attr(tensor, "__index__", lambda value: int(value.handle.data.item()))


def _with_boolean_mask(access: Any, position: int) -> Any:
    """A mask that was combined with a scalar condition holds integers, which Triton 3.9 refuses."""

    def checked(builder: Any, *args: Any, **kwargs: Any) -> Any:
        mask = interpreter.TensorHandle(args[position].data.astype(bool), tl.int1)
        return access(builder, *args[:position], mask, *args[position + 1 :], **kwargs)

    return checked


@contextlib.contextmanager
def repaired() -> Iterator[None]:
    """Encloses one launch."""
    scopes: dict[str, Any] = {}

    def patch_once(function: Any) -> Any:
        # Triton patches the language again at every call of a helper, which is most of a launch's time.
        if function.__module__ not in scopes:
            scopes[function.__module__] = _patch_language(function)
        return SimpleNamespace(restore=lambda: None)

    with (
        _one_at_a_time,
        mock.patch.multiple(_Builder, cast_impl=_rounding_cast, create_dot=_truncating_dot),
        mock.patch.object(_Builder, "create_masked_load", _with_boolean_mask(_Builder.create_masked_load, 1)),
        mock.patch.object(_Builder, "create_masked_store", _with_boolean_mask(_Builder.create_masked_store, 2)),
        mock.patch.multiple(interpreter, _patch_lang=patch_once, _patch_lang_tensor=_patch_tensor_index),
        mock.patch.object(interpreter.interpreter_builder, "options", _options),
        np.errstate(over="ignore"),  # a sigmoid's exponential may be infinite
    ):
        try:
            yield
        finally:
            for scope in reversed(scopes.values()):
                scope.restore()

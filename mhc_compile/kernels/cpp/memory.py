"""Memory for streams. Along a chain they alternate between two buffers, which spares the page faults of fresh ones.

The C allocator hands large blocks back to the system, and faulting one in again takes about as long as a forward
kernel. So when a streams tensor and all its aliases are gone, its buffer passes to the newest streams as their spare,
for the next step to write into. It is freed with them: nothing stays allocated once a chain has run.
"""

import functools
import math
import weakref
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from mhc_compile.compat.tensors import empty_on_cpu

LEAST_BYTES = 1 << 21

Dense = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # the arguments of ``empty_on_cpu``


class _Loan:
    """Keeps a buffer for as long as the storage made from it lives."""

    newest: Callable[[], "_Loan | None"] = staticmethod(lambda: None)

    def __init__(self, buffer: Tensor) -> None:
        self.buffer = buffer
        self.spare: dict[int, Tensor] = {}  # by size; one at most, and `pop` gives it to one thread only
        self.__array_interface__ = {"shape": (buffer.nbytes,), "typestr": "|u1", "data": (buffer.data_ptr(), False)}
        _Loan.newest = weakref.ref(self)

    def __del__(self) -> None:
        heir = type(self).newest()
        if heir is not None and heir.buffer.nbytes == self.buffer.nbytes:
            heir.spare[self.buffer.nbytes] = self.buffer


@functools.lru_cache(maxsize=1024)
def dense(dtype: torch.dtype, *sizes: int) -> Dense:
    return sizes, tuple(math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))), dtype


def empty_streams(like: Tensor) -> Tensor:
    """A contiguous tensor of this shape and dtype that shares memory with no live tensor."""
    size = like.nbytes
    if size < LEAST_BYTES:
        return empty_on_cpu(*dense(like.dtype, *like.shape))
    newest = _Loan.newest()
    buffer = None if newest is None else newest.spare.pop(size, None)
    loan = _Loan(like.new_empty(size, dtype=torch.uint8) if buffer is None else buffer)
    storage = torch.from_numpy(np.asarray(loan)).untyped_storage()
    return like.new_empty(0).set_(storage).resize_(like.shape)  # the size fits, so this only gives it a shape

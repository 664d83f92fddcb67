"""Watch every load and store that the interpreter makes: check it, and count it."""

import contextlib
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
from triton.runtime.interpreter import InterpreterBuilder

from mhc_compile.kernels.triton import runtime

NOBODY, SEVERAL = -1, -2


class Buffer:
    """One tensor of a launch, and which program read and wrote each of its elements."""

    def __init__(self, name, tensor):
        self.name, self.start, self.itemsize = name, tensor.data_ptr(), tensor.element_size()
        self.size = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        self.reader, self.writer = np.full(self.size, NOBODY), np.full(self.size, NOBODY)
        self.visible_to = np.full(self.size, NOBODY)  # a program sees its own stores once it has passed a barrier
        self.requested = 0

    @property
    def unique(self):
        """Elements moved, if each is fetched at most once and stored at most once."""
        return int((self.reader != NOBODY).sum() + (self.writer != NOBODY).sum())

    def holds(self, addresses):
        return self.start <= addresses.min() and addresses.max() < self.start + self.size * self.itemsize

    def access(self, addresses, program, is_store):
        index = (addresses - self.start) // self.itemsize
        self.requested += index.size
        mine = (self.reader[index] == NOBODY) | (self.reader[index] == program)
        is_safe = (self.writer[index] == NOBODY) | ((self.visible_to[index] == program) & (not is_store))
        assert is_safe.all(), f"{self.name} is accessed after a store of the same launch, which is a race"
        if is_store:
            assert mine.all(), f"{self.name} is overwritten while another program reads it"
            self.writer[index] = program
        else:
            fetched = self.writer[index] == NOBODY  # the others are still in cache
            self.reader[index[fetched]] = np.where(mine, program, SEVERAL)[fetched]


@dataclass
class Launch:
    name: str
    grid: tuple
    buffers: list


def tensors(kernel, arguments):
    """(name, tensor) for each tensor among a launch's arguments. One passed twice comes once."""
    found = {}
    for name, argument in zip(kernel.arg_names, arguments, strict=False):
        for value in argument if isinstance(argument, tuple) else [argument]:
            if isinstance(value, torch.Tensor):
                found.setdefault(id(value), (name, value))
    return list(found.values())


@contextlib.contextmanager
def watching():
    """Yields the list of launches. An access outside a launch's tensors, or a race, raises before it happens."""
    launches, launch = [], runtime.launch

    def watched_launch(kernel, grid, *arguments, **constants):
        launches.append(Launch(kernel.__name__, grid, [Buffer(*named) for named in tensors(kernel, arguments)]))
        launch(kernel, grid, *arguments, **constants)

    def watched(method, is_store):
        def access(builder, pointers, *rest):
            mask = np.broadcast_to(rest[is_store].data.astype(bool), pointers.data.shape)
            addresses = pointers.data[mask].astype(np.int64)
            if addresses.size:
                buffer = next((buffer for buffer in launches[-1].buffers if buffer.holds(addresses)), None)
                assert buffer is not None, f"{launches[-1].name} goes out of bounds"
                buffer.access(addresses, np.ravel_multi_index(builder.grid_idx, builder.grid_dim), is_store)
            return method(builder, pointers, *rest)

        return access

    def barrier(builder):
        program = np.ravel_multi_index(builder.grid_idx, builder.grid_dim)
        for buffer in launches[-1].buffers:
            buffer.visible_to[buffer.writer == program] = program

    load, store = InterpreterBuilder.create_masked_load, InterpreterBuilder.create_masked_store
    accesses = {"create_masked_load": watched(load, False), "create_masked_store": watched(store, True)}
    builder = mock.patch.multiple(InterpreterBuilder, **accesses, create_barrier=barrier)
    with mock.patch.object(runtime, "launch", watched_launch), builder:
        yield launches

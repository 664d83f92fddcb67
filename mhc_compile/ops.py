"""The ops that the passes put in a graph: ``mhc::read``, ``mhc::write`` and their fusion.

``write_read`` owns every use of the streams that it writes, so autograd sums stream gradients only where a chain opens.
A compiler traces through it, down to ``mhc::forward`` and ``mhc::backward``. Those have no autograd layer and no
checks, since on a small model Python is most of a site's cost.

A write may start with a *blend*, which makes each stream ``factor·Xᵢ + shift`` on chip: ``factor`` is 0-dim, and
``shift`` has the branch output's shape. A list holds each write as its branch output and gates, then those two if any.
``rule`` is a ``Rule``'s text. Where it has a norm, the gain and offset of that follow the mixer in a list.
"""

import contextlib
import functools
import hashlib
import itertools
import math
import operator
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile import definition, kernels
from mhc_compile.compat import inductor, saved_tensors, subgraphs, tensors
from mhc_compile.definition import Blend, Rule
from mhc_compile.errors import MHCError
from mhc_compile.gates import program
from mhc_compile.kernels import reference, traced
from mhc_compile.kernels.variants import Variant, uses_tf32

Three = tuple[Tensor, Tensor, Tensor]

_dtype, _ndim, _contiguous = operator.attrgetter("dtype"), Tensor.dim, Tensor.contiguous


def _packed_streams(streams: Tensor) -> Tensor:
    """Contiguous streams, except that n copies of one tensor stay one tensor."""
    strides = streams.stride()
    if strides[-2]:
        return streams.contiguous()
    if not tensors.is_concrete(streams) or strides == _strides_of_copies(streams.shape):
        return streams
    return streams[..., :1, :].contiguous().expand(streams.shape)


@functools.lru_cache(maxsize=1024)
def _strides_of_copies(shape: torch.Size) -> tuple[int, ...]:
    return *(math.prod(shape[axis + 1 : -2]) * shape[-1] for axis in range(len(shape) - 2)), 0, 1


@functools.lru_cache(maxsize=1024)
def _casts(streams: torch.dtype, *listed: torch.dtype) -> list[tuple[int, torch.dtype]]:
    """Which of a list's branch outputs and gates need another dtype.

    Branch outputs of one dtype stay narrower than float32 streams, as autocast leaves them.
    """
    narrow = streams is torch.float32 and len({*listed[::2]}) == 1 and listed[0].itemsize == 2
    wanted = itertools.cycle([listed[0] if narrow else streams, definition.coefficient_dtype(streams)])
    return [(index, dtype) for index, (given, dtype) in enumerate(zip(listed, wanted, strict=False)) if given != dtype]


def _packed_writes(dtype: torch.dtype, listed: Sequence[Tensor]) -> tuple[list[Tensor], list[Blend | None]]:
    """Each write's branch output and gates in one list, and its blend in another if any write has one."""
    blends = []
    if not all(map(_ndim, listed[2::2])):  # some are factors
        writes = each_write(listed)
        listed, blends = [item for write in writes for item in write[:2]], [_blend(write, dtype) for write in writes]
    packed = list(map(_contiguous, listed))
    for index, wanted in _casts(dtype, *map(_dtype, packed)):
        packed[index] = packed[index].to(wanted)
    return packed, blends


def _blend(write: Sequence[Tensor], dtype: torch.dtype) -> Blend | None:
    if len(write) == 2:
        return None
    branch, _, factor, shift = write
    if shift.shape != branch.shape:
        raise ValueError(f"A blend needs a shift of shape {tuple(branch.shape)}.")
    return factor.to(branch.device, definition.coefficient_dtype(dtype)), shift.to(dtype).contiguous()


def as_write(branch: Tensor, gates: Tensor, factor: Tensor | None, shift: Tensor | None) -> tuple[Tensor, ...]:
    """A write as a replay list holds it."""
    if factor is None or shift is None:
        if factor is not shift:
            raise ValueError("A blend needs both its factor and its shift.")
        return branch, gates
    if factor.ndim:
        raise ValueError("A blend needs a 0-dim factor.")
    return branch, gates, factor, shift


def each_write(listed: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    writes = []
    while listed:
        size = 4 if len(listed) > 2 and listed[2].ndim == 0 else 2
        writes.append(listed[:size])
        listed = listed[size:]
    return writes


def _empty_forward(inputs: Sequence[Tensor], rule: str, path: str) -> list[Tensor]:
    streams, parsed = inputs[0], Rule.parse(rule)
    tokens, dtype = streams.shape[:-2], definition.coefficient_dtype(streams.dtype)
    return [
        *([streams.new_empty(streams.shape)] if inputs[4 + parsed.affine :] else []),
        streams.new_empty((*tokens, streams.shape[-1]), dtype=parsed.read_as(streams.dtype)),
        streams.new_empty((*tokens, parsed.next_gates), dtype=dtype),
        streams.new_empty((*tokens, parsed.statistics), dtype=dtype),
        *([streams.new_empty(streams.shape, dtype=torch.bfloat16)] if parsed.compact else []),
    ]


def _forward(inputs: Sequence[Tensor], rule: str, path: str) -> list[Tensor]:
    """From streams, a mixer and any write, in any layout: what the path's ``forward`` gives."""
    streams, parsed = inputs[0], Rule.parse(rule)
    if not streams.numel():
        return _empty_forward(inputs, rule, path)
    write = inputs[4 + parsed.affine :]
    (branch, gates), blends = _packed_writes(streams.dtype, write) if write else ((None, None), [])
    weight, bias, scale, *affine = map(_contiguous, inputs[1 : 4 + parsed.affine])
    streams, blend = _packed_streams(streams), blends[0] if blends else None
    results = kernels.load(path).forward(streams, branch, gates, weight, bias, scale, parsed, blend, affine)
    return list(results if write else results[1:])


def _empty_backward(
    saved: Sequence[Tensor], d_written: Tensor | None, d_read: Tensor, d_gates: Tensor | None, rule: str, path: str
) -> list[Tensor]:
    parsed = Rule.parse(rule)
    mixer, (_, base, *listed) = saved[: 3 + parsed.affine], saved[3 + parsed.affine :]
    shape = (*base.shape[:-2], 1, base.shape[-1]) if parsed.copies else base.shape
    d_streams = base.new_empty(shape, dtype=parsed.stream_dtype(base.dtype))
    return [d_streams, *(item.new_empty(item.shape) for item in (*mixer, *(each_write(listed) or [()])[-1]))]


def _backward(
    saved: Sequence[Tensor], d_written: Tensor | None, d_read: Tensor, d_gates: Tensor | None, rule: str, path: str
) -> list[Tensor]:
    """The gradients of ``_forward``'s inputs. ``saved`` is the mixer, the statistics, and a replay list."""
    parsed = Rule.parse(rule)
    size = 3 + parsed.affine
    base, listed = saved[size + 1], saved[size + 2 :]
    if not base.numel():
        return [gradient.zero_() for gradient in _empty_backward(saved, d_written, d_read, d_gates, rule, path)]
    packed, blends = _packed_writes(parsed.stream_dtype(base.dtype), listed)
    weight, bias, scale, *affine, statistics = map(_contiguous, saved[: size + 1])
    d_streams, d_branch, d_gate, *found = kernels.load(path).backward(
        _packed_streams(base),
        packed[::2],
        packed[1::2],
        weight,
        bias,
        scale,
        statistics,
        None if d_written is None else d_written.contiguous(),
        d_read.contiguous(),
        None if d_gates is None else d_gates.contiguous(),
        parsed,
        blends,
        affine,
    )
    if listed:
        blend = len(found) - parsed.affine
        found[3:] = *found[blend:], d_branch, d_gate, *found[3:blend]
    inputs = [*saved[:size], *listed[size - len(found) :]]
    if blends or list(map(_dtype, found)) != list(map(_dtype, inputs)):
        found = [gradient.to(like) for gradient, like in zip(found, inputs, strict=True)]
    return [d_streams.contiguous(), *map(_contiguous, found)]


class Kernels(NamedTuple):
    """The two kernels, as functions or as ops."""

    forward: Callable[..., list[Tensor]]
    backward: Callable[..., list[Tensor]]


@functools.cache
def _going_on(rule: str) -> str:
    """The forward's rule inside a block, whose first step has kept the streams."""
    return Rule.parse(rule)._replace(compact=False).text


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, how: tuple[Kernels, str, str, Sequence[Tensor]], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.kernels, ctx.rule, ctx.path, replay = how
        results = ctx.kernels.forward(inputs, _going_on(ctx.rule) if replay else ctx.rule, ctx.path)
        size = 4 + Rule.parse(ctx.rule).affine
        statistics, *kept = results[3 if inputs[size:] else 2 :]
        ctx.set_materialize_grads(False)  # a chain's last streams and gates have no gradient
        # A compiler takes no second derivative, and would send zeros for kept streams that leave a graph.
        ctx.mark_non_differentiable(statistics, *(item for item in kept if not tensors.is_concrete(item)))
        ctx.save_for_backward(*inputs[1:size], statistics, *(replay or kept or inputs[:1]), *inputs[size:])
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *given: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, rule = ctx.saved_tensors, Rule.parse(ctx.rule)
        mixer, (statistics, base, *listed) = saved[: 3 + rule.affine], saved[3 + rule.affine :]
        seeds = [seed if seed is None else tensors.arrived(seed) for seed in (given if listed else (None, *given))[:3]]
        tokens = statistics.shape[:-1]
        if base.shape[:-2] != tokens or any(item.ndim and item.shape[:-1] != tokens for item in listed):
            base = base.reshape(*tokens, *base.shape[-2:])  # the trunk was reshaped inside the block
            listed = [item.reshape(*tokens, item.shape[-1]) if item.ndim else item for item in listed]
        if seeds[1] is None:
            seeds[1] = torch.zeros_like(base[..., 0, :], dtype=rule.read_as(rule.stream_dtype(base.dtype)))
        # A vectorised Jacobian sends batches of gradients, which have no memory that a kernel could read.
        batched = ctx.kernels is DIRECT and not all(seed is None or tensors.has_memory(seed) for seed in seeds)
        if batched or torch.is_grad_enabled():
            d_streams, *rest = _autograd(
                definition.restored(base) if rule.compact else base, listed, mixer, rule, seeds
            )
        else:
            d_streams, *rest = ctx.kernels.backward([*mixer, statistics, base, *listed], *seeds, ctx.rule, ctx.path)
        if given[4:] and (d_kept := given[4]) is not None:  # only a second derivative has one
            d_streams = d_streams + torch.func.vjp(definition.compact, d_streams)[1](d_kept)[0]
        return None, d_streams.expand_as(base) if rule.copies else d_streams, *rest


def _autograd(
    streams: Tensor, listed: Sequence[Tensor], mixer: Sequence[Tensor], rule: Rule, seeds: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    """The backward by autograd on the definition, which has derivatives of its own."""
    create_graph = torch.is_grad_enabled()
    *earlier, own = each_write(listed) or [()]
    with torch.enable_grad(), definition.without_autocast(streams.device):
        for past in earlier:
            streams = definition.write(streams.relu() if rule.rectifies else streams, *past)
        # The inputs depend on each other. Aliases that only this step uses give the partial derivatives.
        inputs = streams, weight, bias, scale, *rest = [
            tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            for tensor in (streams, *mixer, *own)
        ]
        affine, write = rest[: rule.affine], rest[rule.affine :]
        written = definition.write(streams.relu() if rule.rectifies else streams, *write) if write else streams
        outputs = (written, *definition.read(written, weight, bias, scale, rule, write[1] if write else None, affine))
        used, given = zip(*(pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None), strict=True)
        return torch.autograd.grad(used, inputs, given, create_graph=create_graph, allow_unused=True)


def step(way: Kernels, inputs: Sequence[Tensor], replay: Sequence[Tensor], rule: str, path: str) -> Any:
    """What ``mhc::forward`` returns, with gradients.

    ``replay`` is what the backward keeps in place of the streams: earlier streams, then each write since.
    Where it is empty, the backward keeps the streams, or the compact copy that is then the last result.
    """
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        with saved_tensors.sharing(replay or inputs[:1]) if way is DIRECT else contextlib.nullcontext():
            return _Step.apply((way, rule, path, replay), *inputs)
    return tuple(way.forward(inputs, _going_on(rule) if replay else rule, path))


@functools.cache
def source_digest() -> str:
    """Inductor's caches key on a graph, which names ``read`` and ``write_read`` but shows nothing of what they do.

    The backend adds this to the key. Under any other, it goes into the graph as their ``digest``.
    """
    files = __file__, definition.__file__, program.__file__, subgraphs.__file__, reference.__file__, traced.__file__
    return hashlib.sha256(b"".join(Path(file).read_bytes() for file in files)).hexdigest()


def checked_path(
    path: str,
    rule: str,
    width: int,
    device: torch.device,
    dtype: torch.dtype,
    mixer: tuple[torch.dtype, ...],
    branch: torch.dtype | None,
    blends: tuple[bool, ...],
) -> str:
    """The path for a step in a graph: the reference, if ``"auto"`` would fall back to it when the step runs."""
    if path != "auto":
        return path
    packed = branch and dict(_casts(dtype, branch)).get(0, branch)
    variant = Variant(Rule.parse(rule), width, device, dtype, mixer, packed, blends, tf32=uses_tf32(dtype, packed))
    forward = Rule.parse(_going_on(rule) if blends[1:] else rule)
    both = variant._replace(rule=forward, blends=blends[-1:]), variant  # the forward's, and the backward's
    return "reference" if any(kernels.load(path).path(item) is reference for item in both) else path


def _in_graph(path: str) -> str:
    """Inductor traces the reference path after it has keyed a graph, so there the path names its source."""
    if path != "reference":
        return path
    _have_inductor_trace()
    return f"{path} {source_digest()[:12]}"


@functools.cache
def _have_inductor_trace() -> None:
    for op, function in zip(_DISPATCHED, DIRECT, strict=True):
        subgraphs.expand(op, functools.partial(_traced, function), lambda *given: given[-1].startswith("reference"))


def _traced(function: Callable[..., list[Tensor]], *arguments: Any) -> list[Tensor]:
    return function(*arguments[:-1], "traced")


def _read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, rule: str, path: str, *, digest: str | None = None
) -> Three:
    """The read, the next write's gates, and statistics for the backward."""
    return step(_DISPATCHED, (streams, weight, bias, scale), (), rule, _in_graph(path))


def _write_read(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    replay: list[Tensor],
    rule: str,
    path: str,
    factor: Tensor | None = None,
    shift: Tensor | None = None,
    gain: Tensor | None = None,
    offset: Tensor | None = None,
    *,
    digest: str | None = None,
) -> list[Tensor]:
    """The written streams, then what ``read`` returns for them."""
    affine = (item for item in (gain, offset) if item is not None)
    inputs = (streams, weight, bias, scale, *affine, *as_write(branch, gates, factor, shift))
    return list(step(_DISPATCHED, inputs, replay, rule, _in_graph(path)))


def refuse_second_order() -> None:
    raise MHCError(
        "Inductor's backward has no second derivative, so a compiled model cannot take a gradient with "
        "create_graph=True. The uncompiled model has one: call that for this term."
    )


_library = torch.library.Library("mhc", "DEF")


def _define(name: str, function: Callable[..., Any], fake: Callable[..., Any] | None = None) -> Any:
    """An op with a ``fake`` is a kernel. A tracer sees through any other."""
    _library.define(name + torch.library.infer_schema(function, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
    _library.impl(name, function, "CompositeImplicitAutograd" if fake is None else "CompositeExplicitAutograd")
    if fake is not None:
        _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
        torch.library.register_fake(f"mhc::{name}", fake, lib=_library)
        inductor.call_directly(getattr(torch.ops.mhc, name).default, function)
    return getattr(torch.ops.mhc, name).default


read = _define("read", _read)
write = _define("write", definition.write)  # it exists only between the rewrite and the fusion
write_read = _define("write_read", _write_read)
DIRECT = Kernels(_forward, _backward)
_DISPATCHED = Kernels(_define("forward", _forward, _empty_forward), _define("backward", _backward, _empty_backward))

"""The ops that the passes put in a graph: ``mhc::read``, ``mhc::write`` and their fusion.

``write_read`` owns every use of the streams that it writes, so autograd sums stream gradients only where a chain opens.

A write may start with a *blend*, which makes each stream ``factor·Xᵢ + shift`` on chip: ``factor`` is 0-dim, and
``shift`` has the branch output's shape. A list holds each write as its branch output and gates, then those two if any.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile import definition, kernels
from mhc_compile.definition import Blend, Rule, coefficient_dtype
from mhc_compile.errors import MHCError

Three = tuple[Tensor, Tensor, Tensor]
Four = tuple[Tensor, Tensor, Tensor, Tensor]

# Decoding runs one op per site and token, and Python is then most of the cost.
_rule = functools.cache(Rule)
_coefficient_dtype = functools.cache(coefficient_dtype)


def _packed_streams(streams: Tensor) -> Tensor:
    """Contiguous streams, except that n copies of one tensor stay one tensor."""
    if streams.stride(-2) == 0:
        return streams[..., :1, :].contiguous().expand(streams.shape)
    return streams.contiguous()


def _packed(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return (tensor if tensor.dtype == dtype else tensor.to(dtype)).contiguous()


def _packed_branches(branches: Sequence[Tensor], streams: torch.dtype) -> list[Tensor]:
    """Branch outputs of one dtype. They stay narrower than float32 streams, as autocast leaves them."""
    dtypes = {branch.dtype for branch in branches}
    narrow = streams == torch.float32 and dtypes in ({torch.bfloat16}, {torch.float16})
    return [_packed(branch, branch.dtype if narrow else streams) for branch in branches]


def _packed_blend(write: Sequence[Tensor], streams: Tensor) -> Blend | None:
    if len(write) == 2:
        return None
    branch, _, factor, shift = write
    if factor.ndim or shift.shape != branch.shape:
        raise ValueError(f"A blend needs a 0-dim factor and a shift of shape {tuple(branch.shape)}.")
    return factor.to(streams.device, _coefficient_dtype(streams.dtype)), _packed(shift, streams.dtype)


def as_write(branch: Tensor, gates: Tensor, factor: Tensor | None, shift: Tensor | None) -> tuple[Tensor, ...]:
    """A write as a replay list holds it."""
    if factor is None or shift is None:
        if factor is not shift:
            raise ValueError("A blend needs both its factor and its shift.")
        return branch, gates
    return branch, gates, factor, shift


def each_write(listed: Sequence[Tensor]) -> list[Sequence[Tensor]]:
    writes = []
    while listed:
        size = 4 if len(listed) > 2 and listed[2].ndim == 0 else 2
        writes.append(listed[:size])
        listed = listed[size:]
    return writes


def _empty_read(streams: Tensor, rule: Rule) -> Three:
    tokens, dtype = streams.shape[:-2], coefficient_dtype(streams.dtype)
    return (
        streams.new_empty((*tokens, streams.shape[-1])),
        streams.new_empty((*tokens, rule.gates), dtype=dtype),
        streams.new_empty((*tokens, rule.rows + 1), dtype=dtype),
    )


def run_forward(streams: Tensor, write: Sequence[Tensor], mixer: Sequence[Tensor], rule: Rule, path: str) -> Four:
    """A path's forward on tensors of any layout. With an empty ``write``, the first result means nothing."""
    if streams.numel() == 0:
        return streams.new_empty(streams.shape), *_empty_read(streams, rule)
    dtype = _coefficient_dtype(streams.dtype)
    branch = gates = blend = None
    if write:
        branch, gates, blend = write[0], _packed(write[1], dtype), _packed_blend(write, streams)
        branch = branch.contiguous() if branch.dtype == streams.dtype else _packed_branches([branch], streams.dtype)[0]
    packed = [_packed(tensor, dtype) for tensor in mixer]
    return kernels.load(path).forward(_packed_streams(streams), branch, gates, *packed, rule, blend)


@torch.library.custom_op("mhc::read", mutates_args=())
def read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: str, iterations: int, path: str
) -> Three:
    """The read, the next write's gates, and statistics for the backward."""
    return run_forward(streams, (), (weight, bias, scale), _rule(streams.shape[-2], mixing, iterations), path)[1:]


@torch.library.custom_op("mhc::write_read", mutates_args=())
def write_read(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    replay: list[Tensor],
    mixing: str,
    iterations: int,
    path: str,
    factor: Tensor | None = None,
    shift: Tensor | None = None,
) -> Four:
    """The written streams, then what ``read`` returns for them.

    ``replay`` is what the backward keeps in place of ``streams``: earlier streams, then each write since.
    Where it is empty, the backward keeps ``streams``.
    """
    return _infer(streams, branch, gates, weight, bias, scale, mixing, iterations, path, factor, shift)


def run_backward(
    base: Tensor,
    listed: list[Tensor],
    mixer: list[Tensor],
    statistics: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_gates: Tensor | None,
    mixing: str,
    iterations: int,
    path: str,
) -> list[Tensor]:
    """The gradients of the streams, the mixer and the step's own write, which is the last one listed."""
    if base.numel() == 0:
        return [gradient.zero_() for gradient in _empty_gradients(base, listed, mixer)]
    dtype, writes = statistics.dtype, each_write(listed)
    d_streams, d_branch, d_gate, d_weight, d_bias, d_scale, *d_blend = kernels.load(path).backward(
        _packed_streams(base),
        _packed_branches([write[0] for write in writes], base.dtype),
        [_packed(write[1], dtype) for write in writes],
        *(_packed(tensor, dtype) for tensor in mixer),
        statistics.contiguous(),
        None if d_written is None else d_written.contiguous(),
        d_read.contiguous(),
        None if d_gates is None else d_gates.contiguous(),
        _rule(base.shape[-2], mixing, iterations),
        [_packed_blend(write, base) for write in writes],
    )
    found = (d_streams, d_weight, d_bias, d_scale, d_branch, d_gate, *d_blend)
    inputs = (base, *mixer, *(writes[-1] if writes else ()))
    return [gradient.to(like).contiguous() for gradient, like in zip(found, inputs, strict=False)]


backward = torch.library.custom_op("mhc::backward", run_backward, mutates_args=())


@read.register_fake
def _(streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: str, iterations: int, path: str) -> Three:
    return _empty_read(streams, Rule(int(streams.shape[-2]), mixing, iterations))


def _empty_infer(streams: Tensor, *rest: Any) -> Four:
    mixing, iterations = rest[5:7]
    return streams.new_empty(streams.shape), *_empty_read(streams, Rule(int(streams.shape[-2]), mixing, iterations))


@write_read.register_fake
def _(*args: Any) -> Four:
    return _empty_infer(*args[:6], *args[7:])


def _empty_gradients(base: Tensor, listed: list[Tensor], mixer: list[Tensor], *rest: Any) -> list[Tensor]:
    own = each_write(listed)[-1] if listed else ()
    return [tensor.new_empty(tensor.shape) for tensor in (base, *mixer, *own)]


backward.register_fake(_empty_gradients)


def keep(ctx: Any, mixer: Sequence[Tensor], statistics: Tensor, writes: Sequence[Tensor], rule: Sequence[Any]) -> None:
    """Save what ``gradients`` needs. ``writes`` is a replay list that ends with the step's own write."""
    ctx.set_materialize_grads(False)  # a chain's last streams and gates have no gradient
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(*mixer, statistics, *writes)
    ctx.rule = rule


def gradients(
    ctx: Any,
    kernel: Callable[..., list[Tensor]] | None,
    d_written: Tensor | None,
    d_read: Tensor | None,
    d_gates: Tensor | None,
) -> Sequence[Tensor]:
    """What ``backward`` returns for a step that ``keep`` saved. ``kernel`` is that op or ``run_backward``.

    Without a kernel, and under ``create_graph=True``, autograd differentiates the definition.
    """
    weight, bias, scale, statistics, base, *listed = ctx.saved_tensors
    tokens, mixer = statistics.shape[:-1], [weight, bias, scale]
    if base.shape[:-2] != tokens or any(item.ndim and item.shape[:-1] != tokens for item in listed):  # a reshaped trunk
        base = base.reshape(*tokens, *base.shape[-2:])
        listed = [item.reshape(*tokens, item.shape[-1]) if item.ndim else item for item in listed]
    if d_read is None:
        d_read = torch.zeros_like(base[..., 0, :])
    if kernel is None or torch.is_grad_enabled():
        return _autograd(base, listed, mixer, Rule(base.shape[-2], *ctx.rule[:2]), (d_written, d_read, d_gates))
    return kernel(base, listed, mixer, statistics, d_written, d_read, d_gates, *ctx.rule)


def _autograd(
    streams: Tensor, listed: Sequence[Tensor], mixer: Sequence[Tensor], rule: Rule, seeds: Sequence[Tensor | None]
) -> Sequence[Tensor]:
    create_graph = torch.is_grad_enabled()
    *earlier, own = each_write(listed) or [()]
    with torch.enable_grad(), definition.without_autocast(streams.device):
        for past in earlier:
            streams = definition.write(streams, *past)
        # The inputs depend on each other. Aliases that only this step uses give the partial derivatives.
        inputs = streams, weight, bias, scale, *write = [
            tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            for tensor in (streams, *mixer, *own)
        ]
        written = definition.write(streams, *write) if write else streams
        outputs = (written, *definition.read(written, weight, bias, scale, rule))
        used, given = zip(*(pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None), strict=True)
        return torch.autograd.grad(used, inputs, given, create_graph=create_graph)


def _keep_read(ctx: Any, inputs: tuple[Any, ...], output: Three) -> None:
    keep(ctx, inputs[1:4], output[-1], inputs[:1], inputs[4:])


def _read_gradients(ctx: Any, d_read: Tensor | None, d_gates: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    return *gradients(ctx, backward, None, d_read, d_gates), None, None, None


def _keep_write_read(ctx: Any, inputs: tuple[Any, ...], output: Four) -> None:
    streams, branch, gates, *mixer, replay = inputs[:7]
    ctx.replayed = len(replay)
    keep(ctx, mixer, output[-1], [*(replay or [streams]), *as_write(branch, gates, *inputs[10:])], inputs[7:10])


def _write_read_gradients(ctx: Any, *seeds: Tensor | None) -> tuple[Any, ...]:
    d_streams, d_weight, d_bias, d_scale, d_branch, d_gates, *d_blend = gradients(ctx, backward, *seeds[:3])
    return d_streams, d_branch, d_gates, d_weight, d_bias, d_scale, [None] * ctx.replayed, None, None, None, *d_blend


def refuse_second_order() -> None:
    raise MHCError(
        "Inductor's backward has no second derivative, so a compiled model cannot take a gradient with "
        "create_graph=True. The uncompiled model has one: call that for this term."
    )


read.register_autograd(_read_gradients, setup_context=_keep_read)
write_read.register_autograd(_write_read_gradients, setup_context=_keep_write_read)

# A lone write exists only between the rewrite and the fusion, so it needs no kernel.
torch.library.define("mhc::write", torch.library.infer_schema(definition.write, mutates_args=()))
torch.library.impl("mhc::write", "CompositeImplicitAutograd", definition.write)


def _infer(
    streams: Tensor,
    branch: Tensor,
    gates: Tensor,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    mixing: str,
    iterations: int,
    path: str,
    factor: Tensor | None = None,
    shift: Tensor | None = None,
) -> Four:
    """``write_read`` for a graph that has no backward, without custom_op's checks and autograd layer."""
    rule = _rule(streams.shape[-2], mixing, iterations)
    return run_forward(streams, as_write(branch, gates, factor, shift), (weight, bias, scale), rule, path)


_library = torch.library.Library("mhc", "FRAGMENT")
_library.define("infer" + torch.library.infer_schema(_infer, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
_library.impl("infer", _infer, "CompositeExplicitAutograd")
torch.library.register_fake("mhc::infer", _empty_infer, lib=_library)

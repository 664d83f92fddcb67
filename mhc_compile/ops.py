"""The ops that the passes put in a graph: ``mhc::read``, ``mhc::write`` and their fusion.

``write_read`` owns every use of the streams that it writes, so autograd sums stream gradients only where a chain opens.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from mhc_compile import definition, kernels
from mhc_compile.definition import Rule, coefficient_dtype
from mhc_compile.errors import MHCError

Three = tuple[Tensor, Tensor, Tensor]
Four = tuple[Tensor, Tensor, Tensor, Tensor]
Six = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]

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


def _empty_read(streams: Tensor, rule: Rule) -> Three:
    tokens, dtype = streams.shape[:-2], coefficient_dtype(streams.dtype)
    return (
        streams.new_empty((*tokens, streams.shape[-1])),
        streams.new_empty((*tokens, rule.gates), dtype=dtype),
        streams.new_empty((*tokens, rule.rows + 1), dtype=dtype),
    )


def run_forward(
    streams: Tensor, branch: Tensor | None, gates: Tensor | None, mixer: Sequence[Tensor], rule: Rule, path: str
) -> Four:
    """A path's forward on tensors of any layout. Without a branch, the first result means nothing."""
    if streams.numel() == 0:
        return streams.new_empty(streams.shape), *_empty_read(streams, rule)
    dtype = _coefficient_dtype(streams.dtype)
    if branch is not None and gates is not None:
        gates = _packed(gates, dtype)
        branch = branch.contiguous() if branch.dtype == streams.dtype else _packed_branches([branch], streams.dtype)[0]
    packed = [_packed(tensor, dtype) for tensor in mixer]
    return kernels.load(path).forward(_packed_streams(streams), branch, gates, *packed, rule)


@torch.library.custom_op("mhc::read", mutates_args=())
def read(
    streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: str, iterations: int, path: str
) -> Three:
    """The read, the next write's gates, and statistics for the backward."""
    return run_forward(streams, None, None, (weight, bias, scale), _rule(streams.shape[-2], mixing, iterations), path)[
        1:
    ]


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
) -> Four:
    """The written streams, then what ``read`` returns for them.

    ``replay`` is what the backward keeps in place of ``streams``: earlier streams, then the branch
    output and gates of each write since. Where it is empty, the backward keeps ``streams``.
    """
    return run_forward(
        streams, branch, gates, (weight, bias, scale), _rule(streams.shape[-2], mixing, iterations), path
    )


def run_backward(
    base: Tensor,
    branches: list[Tensor],
    gates: list[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    statistics: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_gates: Tensor | None,
    mixing: str,
    iterations: int,
    path: str,
) -> Six:
    """The gradients of streams, branch, gates, weight, bias and scale. A lone read leaves two empty."""
    mixer = (weight, bias, scale)
    if base.numel() == 0:
        return tuple(gradient.zero_() for gradient in _empty_gradients(base, branches, gates, *mixer))  # type: ignore[return-value]
    dtype = statistics.dtype
    gradients = kernels.load(path).backward(
        _packed_streams(base),
        _packed_branches(branches, base.dtype),
        [_packed(gate, dtype) for gate in gates],
        *(_packed(tensor, dtype) for tensor in mixer),
        statistics.contiguous(),
        None if d_written is None else d_written.contiguous(),
        d_read.contiguous(),
        None if d_gates is None else d_gates.contiguous(),
        _rule(base.shape[-2], mixing, iterations),
    )
    inputs = (base, *(branches[-1:] or [base]), *(gates[-1:] or [base]), *mixer)
    return tuple(  # type: ignore[return-value]
        base.new_empty(0) if gradient is None else _packed(gradient, like.dtype)
        for gradient, like in zip(gradients, inputs, strict=True)
    )


backward = torch.library.custom_op("mhc::backward", run_backward, mutates_args=())


@read.register_fake
def _(streams: Tensor, weight: Tensor, bias: Tensor, scale: Tensor, mixing: str, iterations: int, path: str) -> Three:
    return _empty_read(streams, Rule(int(streams.shape[-2]), mixing, iterations))


@write_read.register_fake
def _empty_write_read(streams: Tensor, *rest: Any) -> Four:
    mixing, iterations, _ = rest[-3:]
    return streams.new_empty(streams.shape), *_empty_read(streams, Rule(int(streams.shape[-2]), mixing, iterations))


def _empty_gradients(base: Tensor, branches: list[Tensor], gates: list[Tensor], *rest: Any) -> tuple[Tensor, ...]:
    step = (branches[-1], gates[-1]) if branches else (base.new_empty(0),) * 2
    return tuple(tensor.new_empty(tensor.shape) for tensor in (base, *step, *rest[:3]))


backward.register_fake(_empty_gradients)


def keep(ctx: Any, mixer: Sequence[Tensor], statistics: Tensor, writes: Sequence[Tensor], rule: Sequence[Any]) -> None:
    """Save what ``gradients`` needs. ``writes`` is a replay list that ends with the step's own write."""
    ctx.set_materialize_grads(False)  # a chain's last streams and gates have no gradient
    ctx.mark_non_differentiable(statistics)
    ctx.save_for_backward(*mixer, statistics, *writes)
    ctx.rule = rule


def gradients(
    ctx: Any, kernel: Callable[..., Six], d_written: Tensor | None, d_read: Tensor | None, d_gates: Tensor | None
) -> Sequence[Tensor | None]:
    """What ``backward`` returns for a step that ``keep`` saved. ``kernel`` is that op, or ``run_backward``."""
    weight, bias, scale, statistics, base, *writes = ctx.saved_tensors
    tokens = statistics.shape[:-1]
    if base.shape[:-2] != tokens or any(tensor.shape[:-1] != tokens for tensor in writes):  # the trunk was reshaped
        base = base.reshape(*tokens, *base.shape[-2:])
        writes = [tensor.reshape(*tokens, tensor.shape[-1]) for tensor in writes]
    if d_read is None:
        d_read = torch.zeros_like(base[..., 0, :])
    if torch.is_grad_enabled():  # create_graph=True
        rule = Rule(base.shape[-2], *ctx.rule[:2])
        return _differentiable_gradients(base, writes, (weight, bias, scale), rule, (d_written, d_read, d_gates))
    return kernel(
        base, writes[0::2], writes[1::2], weight, bias, scale, statistics, d_written, d_read, d_gates, *ctx.rule
    )


def _differentiable_gradients(
    streams: Tensor, writes: Sequence[Tensor], mixer: Three, rule: Rule, seeds: Sequence[Tensor | None]
) -> Sequence[Tensor | None]:
    with definition.without_autocast(streams.device):
        for branch, gates in zip(writes[0:-2:2], writes[1:-2:2], strict=True):
            streams = definition.write(streams, branch, gates)
        # The inputs depend on each other. Aliases that only this step uses give the partial derivatives.
        inputs = [
            tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()
            for tensor in (streams, *writes[-2:], *mixer)
        ]
        written = definition.write(*inputs[:-3]) if writes else inputs[0]
        outputs = (written, *definition.read(written, inputs[-3], inputs[-2], inputs[-1], rule))
        used, given = zip(*(pair for pair in zip(outputs, seeds, strict=True) if pair[1] is not None), strict=True)
        found = torch.autograd.grad(used, inputs, given, create_graph=True, materialize_grads=True)
    return found if writes else (found[0], None, None, *found[1:])


def _keep_read(ctx: Any, inputs: tuple[Any, ...], output: Three) -> None:
    keep(ctx, inputs[1:4], output[-1], inputs[:1], inputs[4:])


def _read_gradients(ctx: Any, d_read: Tensor | None, d_gates: Tensor | None, _: None) -> tuple[Tensor | None, ...]:
    d_streams, _, _, *d_mixer = gradients(ctx, backward, None, d_read, d_gates)
    return d_streams, *d_mixer, None, None, None


def _keep_write_read(ctx: Any, inputs: tuple[Any, ...], output: Four) -> None:
    streams, branch, gates, *mixer, replay = inputs[:7]
    ctx.replayed = len(replay)
    keep(ctx, mixer, output[-1], [*(replay or [streams]), branch, gates], inputs[7:])


def _write_read_gradients(ctx: Any, *seeds: Tensor | None) -> tuple[Any, ...]:
    return *gradients(ctx, backward, *seeds[:3]), [None] * ctx.replayed, None, None, None


def refuse_second_order() -> None:
    raise MHCError(
        "Inductor's backward has no second derivative, so a compiled model cannot take a gradient with "
        "create_graph=True. The uncompiled model has one: call that for this term."
    )


read.register_autograd(_read_gradients, setup_context=_keep_read)
write_read.register_autograd(_write_read_gradients, setup_context=_keep_write_read)

# A lone write exists only between the rewrite and the fusion, so it needs no kernel.
torch.library.define("mhc::write", "(Tensor streams, Tensor branch, Tensor gates) -> Tensor")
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
) -> Four:
    """``write_read`` for a graph that has no backward, without custom_op's checks and autograd layer."""
    return run_forward(
        streams, branch, gates, (weight, bias, scale), _rule(streams.shape[-2], mixing, iterations), path
    )


_library = torch.library.Library("mhc", "FRAGMENT")
_library.define("infer" + torch.library.infer_schema(_infer, mutates_args=()), tags=torch.Tag.pt2_compliant_tag)
_library.impl("infer", _infer, "CompositeExplicitAutograd")
torch.library.register_fake("mhc::infer", _empty_write_read, lib=_library)

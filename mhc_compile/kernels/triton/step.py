"""One step, forward and backward: its tensors and the order of its launches. ``kernels.reference`` is the contract."""

import functools
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from torch import Tensor

from mhc_compile.definition import Blend, Rule
from mhc_compile.kernels.triton import launches, runtime
from mhc_compile.kernels.triton.launches import Launches
from mhc_compile.kernels.triton.tiles import Overrides
from mhc_compile.kernels.variants import Sample, uses_tf32

MOST_WRITES = 12  # that one launch replays
# The last sweep redoes up to this many writes itself. Beyond that the first sweep hands it the rebuilt streams,
# which moves about as much and halves the arithmetic.
MOST_WRITES_TWICE = 2

_rehearsed: set[tuple[Any, ...]] = set()  # the kernels that threads have had a try at


class _Writes(NamedTuple):
    """Streams, and the writes to apply to them. The fields are in the order of the kernels' arguments."""

    base: Tensor
    branches: tuple[Tensor, ...]
    gates: tuple[Tensor, ...]
    blend_factors: Tensor | None
    """One for each write, if any has a shift."""
    shifts: tuple[Tensor | None, ...]

    @classmethod
    def of(
        cls, base: Tensor, branches: Sequence[Tensor], gates: Sequence[Tensor], blends: Sequence[Blend | None]
    ) -> "_Writes":
        present = next(filter(None, blends), None)
        if present is None:
            return cls(base, tuple(branches), tuple(gates), None, (None,) * len(branches))
        # One tensor, since Triton would compile a variant for each alignment of the factors in a tuple.
        factors = torch.stack([(blend or present)[0] for blend in blends]) if len(blends) > 1 else present[0][None]
        return cls(base, tuple(branches), tuple(gates), factors, tuple(blend[1] if blend else None for blend in blends))

    def part(self, streams: Tensor, start: int, stop: int | None = None) -> "_Writes":
        """Some of the writes, given the streams that they start from."""
        span, factors = slice(start, stop), self.blend_factors
        if factors is not None:
            factors = factors[span] if any(shift is not None for shift in self.shifts[span]) else None
        return _Writes(streams, self.branches[span], self.gates[span], factors, self.shifts[span])


def _distinct(streams: Tensor) -> int:
    return int(streams.stride(-2) != 0)


def _floats(like: Tensor, *shape: int) -> Tensor:
    return like.new_empty(*shape, dtype=torch.float32)


class Tiled(NamedTuple):
    """This path on other tiles than those of the tables."""

    overrides: Overrides = ()
    plan: Callable[..., Launches] = launches.cached

    def launches(self, streams: Tensor, branch: Tensor | None, rule: Rule) -> Launches:
        dtype = rule.stream_dtype(streams.dtype)
        tf32 = uses_tf32(dtype, None if branch is None else branch.dtype)
        return self.plan(rule, streams.shape, dtype, streams.device, tf32, self.overrides)

    def forward(self, *arguments: Any) -> tuple[Any, ...]:
        return forward(*arguments, tiled=self)

    def backward(self, *arguments: Any) -> tuple[Any, ...]:
        return backward(*arguments, tiled=self)


_UNTUNED = Tiled()


def forward(
    streams: Tensor,
    branch: Tensor | None,
    gates: Tensor | None,
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    rule: Rule,
    blend: Blend | None = None,
    affine: Sequence[Tensor] = (),
    *,
    tiled: Tiled = _UNTUNED,
) -> tuple[Any, ...]:
    run = tiled.launches(streams, branch, rule)
    written = None if branch is None else streams.new_empty(*streams.shape)
    after = streams if written is None else written
    read = streams.new_empty(*run.leading, run.width, dtype=rule.read_as(run.dtype))
    kept = streams.new_empty(*streams.shape, dtype=torch.bfloat16) if rule.compact else None
    following, statistics = (_floats(streams, *run.leading, size) for size in (rule.next_gates, rule.statistics))
    partial = _floats(streams, run.projection_parts, run.tokens, run.rows + 1)
    early, late = (read, None) if run.reads_early else (None, read)
    used = gates if rule.single_pass and (run.is_wide or not run.rows) else None
    mixer = bias, scale, run.constants, tuple(affine)
    finish = functools.partial(run.read, after, used, partial, *mixer, late, following, statistics, _distinct(after))
    with runtime.on(run.device):
        if run.is_wide:
            if branch is not None and gates is not None:
                _replay_wide(run, _Writes.of(streams, [branch], [gates], [blend]), None, None, written)
            if run.rows:
                run.project(after.contiguous(), weight, partial)
        else:
            if not run.rows:
                finish()
            write, pre = (branch, gates, *(blend or (None, None))), None if run.rows else statistics
            run.write_project(streams, *write, weight, pre, written, early, kept, partial, _distinct(streams))
        if run.is_wide or run.rows:
            finish()
    return (written, read, following, statistics, kept)[: 4 + rule.compact]


def backward(
    base: Tensor,
    branches: Sequence[Tensor],
    gates: Sequence[Tensor],
    weight: Tensor,
    bias: Tensor,
    scale: Tensor,
    statistics: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_gates: Tensor | None,
    rule: Rule,
    blends: Sequence[Blend | None] = (),
    affine: Sequence[Tensor] = (),
    *,
    tiled: Tiled = _UNTUNED,
) -> tuple[Tensor | None, ...]:
    run = tiled.launches(base, branches[-1] if branches else None, rule)
    writes = _Writes.of(base, branches, gates, blends)
    d_branch = branches[-1].new_empty(*d_read.shape) if branches else None
    d_shift = base.new_empty(*d_read.shape, dtype=run.dtype) if blends and blends[-1] is not None else None
    only_adds = not rule.entries and d_shift is None
    norm_partials: tuple[Tensor, ...] = ()
    with runtime.on(run.device):
        while len(writes.branches) > MOST_WRITES:
            rebuilt = base.new_empty(*base.shape, dtype=run.dtype)
            (_replay_wide if run.is_wide else _replay)(run, writes.part(writes.base, 0, MOST_WRITES), None, rebuilt)
            writes = writes.part(rebuilt, MOST_WRITES - 1)

        if run.is_wide:
            before = base.new_empty(*base.shape) if len(writes.branches) > 1 and not only_adds else None
            written = base.new_empty(*base.shape) if branches else None
            d_pre = _replay_wide(run, writes, d_read, before, written)
        else:
            d_streams = base.new_empty(*base.shape, dtype=run.dtype)
            before = d_streams if len(writes.branches) > MOST_WRITES_TWICE else None
            d_normed, through_norm = d_read, tuple[Any, ...]()
            if rule.norm:  # float16 would be too short a range for the read's gradient
                d_read = torch.empty_like(d_read, dtype=None if d_read.dtype is torch.bfloat16 else run.dtype)
                norm_partials = tuple([_floats(base, run.norm_gradients.grid[0], run.width) for _ in affine])
                through_norm = statistics, bias, scale, run.constants, tuple(affine), d_read, norm_partials
            d_pre = _replay(run, writes, None if run.reads_early else d_normed, before, *through_norm)
        if before is not None:
            writes = writes.part(before, -1)

        launch, factors = run.coefficient_gradients, _floats(base, run.tokens, run.factors) if run.rows else statistics
        partials = [_floats(base, launch.grid[0], run.scales), _floats(base, launch.grid[0], run.biases)]
        used = gates[-1] if rule.single_pass and gates else None
        if not (run.rows or run.is_wide or rule.single_pass):
            d_pre = _floats(base, run.pre_parts, run.tokens, run.n)
        seeds = d_pre, statistics if d_gates is None else d_gates
        arguments = statistics, bias, scale, run.constants, used, *seeds, factors, partials[1], partials[0]
        if run.rows:
            launch(*arguments, int(d_gates is not None))

        if run.is_wide:
            after, d_streams = base.contiguous() if written is None else written, base.new_empty(*base.shape)
            partials.append(_floats(base, run.weight_gradient.grid[2] if run.rows else 1, *weight.shape))
            if run.rows:
                run.weight_gradient(after, factors, partials[-1])
            run.read_gradient(after, weight, factors, d_written, d_read, d_streams)
            if d_branch is not None:
                d_after, d_streams = d_streams, d_streams if only_adds else after
                partials += _write_gradients(run, writes, d_after, d_streams, d_branch, d_shift)
        else:
            results = d_streams, d_branch, d_shift, None if run.rows else d_pre
            partials += _gradients(run, writes, weight, factors, d_written, d_read, *results)
        if not run.rows:
            launch(*arguments, int(d_gates is not None))

        d_blend = () if d_shift is None else (partials.pop().sum(), d_shift)
        d_scale, d_bias, d_weight, *d_gate = totals = tuple(map(torch.empty_like, (scale, bias, weight, *gates[-1:])))
        add, d_affine = (
            run.add_partials(len(partials[2]), len(partials[3]) if gates else 0),
            (*map(torch.empty_like, affine),),
        )
        add(tuple(partials), totals, norm_partials, d_affine)
    if run.is_wide and used is not None and d_pre is not None:
        d_gate[0][..., -run.n :] = d_pre.sum(0).view(*run.leading, -1)
    return d_streams, d_branch, d_gate[0] if d_gate else None, d_weight, d_bias, d_scale, *d_blend, *d_affine


def rehearse(sample: Sample, overrides: Overrides) -> list[Callable[[], Any]]:
    """Run nothing, and return what gives each compiled kernel of the sample's step.

    Threads compile them ahead, all at once, and also those of the block's earlier sites, whose backward follows.
    A thread's failure is dropped, since it may be a passing one: Python 3.11 can fail to parse on two threads at once.
    """
    found: dict[tuple[Any, ...], Callable[[], Any]] = {}

    class Noted(runtime.Launch):
        def __call__(self, *arguments: Any) -> None:
            key = sample.base.device, self.kernel, *runtime.kinds_of(arguments), *self.constants.items()
            found[key] = functools.partial(
                self.kernel.warmup, *arguments, *self.sizes, grid=self.grid, **self.constants
            )

    def compile_on_device(key: tuple[Any, ...]) -> None:
        with runtime.on(sample.base.device):
            found[key]()

    path = Tiled(overrides, functools.partial(Launches, launch=Noted))
    sample.backward(path, statistics := sample.forward(path)[3])
    own = list(found.values())
    for count in range(1, min(len(sample.branches), MOST_WRITES + 1)):
        writes = {name: getattr(sample, name)[:count] for name in ("branches", "gates", "blends")}
        sample._replace(**writes).backward(path, statistics)
    with ThreadPoolExecutor() as threads:
        for key in found.keys() - _rehearsed:
            _rehearsed.add(key)
            threads.submit(compile_on_device, key)
    return own


def _replay(run: Launches, writes: _Writes, d_read: Tensor | None, before: Tensor | None, *norm: Any) -> Tensor | None:
    """The first sweep, if it has anything to find. Returns the parts of ``d_pre``. ``norm`` is what a norm needs."""
    if d_read is None and before is None:
        return None
    base, branches, gates, factors, shifts = writes
    d_pre = None if d_read is None else _floats(base, run.pre_parts, run.tokens, run.n)
    earlier, blended = len(branches) - 1, 0
    if factors is not None:
        blended = sum(1 << k for k, shift in enumerate(shifts) if shift is not None)
        shifts = tuple(shifts[blended.bit_length() - 1] if shift is None else shift for shift in shifts)
    if before is not None:
        spare = MOST_WRITES - len(branches)
        branches, gates, shifts = (
            branches + branches[-1:] * spare,
            gates + gates[-1:] * spare,
            shifts + shifts[-1:] * spare,
        )
    launch = run.norm_gradients if norm else run.replay
    launch(base, branches, gates, factors, shifts, d_read, before, d_pre, *norm, _distinct(base), earlier, blended)
    return d_pre


def _gradients(
    run: Launches,
    writes: _Writes,
    weight: Tensor,
    factors: Tensor,
    d_written: Tensor | None,
    d_read: Tensor,
    d_streams: Tensor,
    d_branch: Tensor | None,
    d_shift: Tensor | None,
    d_pre: Tensor | None,
) -> list[Tensor]:
    """The partial gradients of the weight and, where the step has them, of the gates and the blend's factor."""
    launch = run.gradients_with_shifts if len(writes.shifts) > 1 and writes.blend_factors is not None else run.gradients
    column_tiles, parts = launch.grid
    d_weight = _floats(d_read, parts, *weight.shape)
    d_gates = None if d_branch is None else _floats(d_read, column_tiles, run.tokens, run.gates)
    d_factor = None if d_shift is None else _floats(d_read, column_tiles, run.tokens)
    results = d_streams, d_branch, d_gates, d_weight, d_factor, d_shift, d_pre
    seeds = d_streams if d_written is None else d_written, d_read
    launch(*writes, weight, factors, *seeds, *results, _distinct(writes.base), int(d_written is not None))
    return [partial for partial in (d_weight, d_gates, d_factor) if partial is not None]


def _replay_wide(
    run: Launches, writes: _Writes, d_read: Tensor | None, before: Tensor | None, after: Tensor | None = None
) -> Tensor | None:
    d_pre = None if d_read is None else _floats(d_read, run.pre_parts, run.tokens, run.n)
    run.wide_replay(*writes, d_read, before, after, d_pre, _distinct(writes.base))
    return d_pre


def _write_gradients(
    run: Launches, writes: _Writes, d_after: Tensor, d_streams: Tensor, d_branch: Tensor, d_shift: Tensor | None
) -> list[Tensor]:
    parts = run.write_gradients.grid[1]
    d_gates = _floats(d_after, parts, run.tokens, run.gates)
    d_factor = None if d_shift is None else _floats(d_after, parts, run.tokens)
    before, (branch,), (gates,), factor, (shift,) = writes.part(writes.base, -1)
    results = d_streams, d_branch, d_gates, d_factor, d_shift
    run.write_gradients(before, branch, gates, factor, shift, d_after, *results, _distinct(before))
    return [d_gates] if d_factor is None else [d_gates, d_factor]

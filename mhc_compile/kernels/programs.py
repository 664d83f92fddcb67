"""A rule's coefficients and their gradient, as the programs that the C++ and Triton gate code is written from."""

import functools
from typing import NamedTuple

from torch import Tensor

from mhc_compile import definition
from mhc_compile.definition import Rule
from mhc_compile.gates import analysis, functions, gradient
from mhc_compile.gates.builder import Builder
from mhc_compile.gates.program import Program

PARAMETERS = ("bias", "scale")


class Programs(NamedTuple):
    forward: Program  # from raw, mean_square, bias and scale, to pre and gates
    pre: Program  # to pre alone
    backward: Program  # from those, d_pre and d_gates, to pre and each input's gradient: d_raw and so on
    softmax_size: int  # the rows after the first 2n fall in groups of this size whose shift changes nothing; or 0
    pre_rows: int  # pre depends on no later rows


@functools.lru_cache(maxsize=256)
def of(rule: Rule) -> Programs:
    return functions.in_isolation(_of, rule) if rule == rule.unfolded else of(rule.unfolded)


def _of(rule: Rule) -> Programs:
    forward, builder = rule.own or _traced(rule), Builder()
    inputs = {name: builder.input(name, shape) for name, shape in forward.inputs}
    pre = builder.finish({"pre": builder.call(forward, inputs)["pre"]})
    seeds = {"gates": builder.input("d_gates", (rule.next_gates,))}
    if not rule.single_pass:
        seeds["pre"] = builder.input("d_pre", (rule.streams,))
    outputs, gradients = gradient.pull_back(builder, forward, inputs, seeds)
    if "mean_square" in gradients:  # a root's slope at 0 is infinite, but it only multiplies streams that are 0
        is_zero = builder.apply("eq", inputs["mean_square"], 0)
        gradients["mean_square"] = builder.apply("where", is_zero, 0, gradients["mean_square"])
    backward = builder.finish({"pre": outputs["pre"]} | {f"d_{name}": item for name, item in gradients.items()})
    pre_rows = max(analysis.depends_on(pre, "pre", "raw"), default=-1) + 1
    return Programs(forward, pre, backward, _softmax_size(forward, 2 * rule.streams, rule.streams), pre_rows)


def _traced(rule: Rule) -> Program:
    def coefficients(raw: Tensor, mean_square: Tensor, bias: Tensor, scale: Tensor) -> dict[str, Tensor]:
        return dict(zip(("pre", "gates"), definition.coefficients(raw, mean_square, bias, scale, rule), strict=True))

    per_token = {"raw": (rule.rows,), "mean_square": (int(rule.rows > 0),)}
    return functions.trace(coefficients, per_token, dict(zip(PARAMETERS, rule.shapes(1)[1:], strict=True)))


def _softmax_size(forward: Program, first: int, streams: int) -> int:
    rest = forward.size("raw") - first
    for size in (streams, rest) if rest > 1 else ():
        groups = [0] * first + [1 + row // size for row in range(rest)]
        if not rest % size and analysis.ignores_shifts(forward, "raw", groups):
            return size
    return 0

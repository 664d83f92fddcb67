"""The chips and the arguments that the tools work with."""

import torch

from mhc_compile.kernels.triton.runtime import H100, Chip

CHIPS = {
    chip.architecture: chip
    for chip in (
        Chip("sm_75", 40, 65_536),
        Chip("sm_80", 108, 166_912),
        Chip("sm_89", 128, 101_376),
        H100,
        Chip("sm_100", 148, 232_448),
        Chip("gfx942", 304, 65_536),
        Chip("gfx1100", 48, 65_536),
    )
}


def step_arguments(rule, tokens, width, writes, dtype, branch_dtype=None, device="meta", blends=""):
    """Arguments of `forward` and of `backward`, all zero, for a site that is `writes` into its block.

    `blends` has a letter for each write: "-" where it has no blend.
    """

    def zeros(*shape, dtype=torch.float32):
        return torch.zeros(shape, dtype=dtype, device=device)

    read, affine = rule.read_as(dtype), [zeros(width)] * rule.affine
    streams, d_written = (zeros(tokens, rule.streams, width, dtype=dtype) for _ in range(2))
    branches = [zeros(tokens, width, dtype=branch_dtype or dtype) for _ in range(writes)]
    gates = [zeros(tokens, rule.gates) for _ in range(writes)]
    mixer = [zeros(*shape) for shape in rule.shapes(width)]
    write = (branches[-1], gates[-1]) if writes else (None, None)
    gradients = d_written, zeros(tokens, width, dtype=read), zeros(tokens, rule.gates)
    statistics = zeros(tokens, rule.statistics)
    pairs = [None if letter == "-" else (zeros(), zeros(tokens, width, dtype=dtype)) for letter in blends]
    forward = (streams, *write, *mixer, rule, pairs[-1] if pairs else None, affine)
    base = streams.bfloat16() if rule.compact else streams
    return forward, (base, branches, gates, *mixer, statistics, *gradients, rule, pairs, affine)

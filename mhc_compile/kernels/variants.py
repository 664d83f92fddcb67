"""What a step's kernels are specialised on, and their error against the definition on a few seeded tokens."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from mhc_compile import definition
from mhc_compile.compat.tensors import tree_map_only
from mhc_compile.definition import Blend, Rule
from mhc_compile.errors import MHCError

TOKENS = 19  # a whole tile of the backward, and a ragged one
# A result's largest error may be this share of its largest value. Sound kernels stay far below, and broken ones above.
EXACT, ROUNDED = 3e-4, 3e-2


class KernelPath(Protocol):
    """``mhc_compile.kernels.reference`` states the contract."""

    @property
    def forward(self) -> Callable[..., tuple[Any, ...]]: ...

    @property
    def backward(self) -> Callable[..., tuple[Any, ...]]: ...


class Unusable(MHCError):
    """Why a variant's kernels must not run. Failures with one ``summary`` have one cause for the user."""

    def __init__(self, summary: str, detail: str, fix: str) -> None:
        super().__init__(summary, detail, fix)
        self.summary, self._text = summary, f"{summary}: {detail.rstrip('.')}. {fix}."

    def __str__(self) -> str:
        return f'{self._text} kernels="auto" or "reference" runs without them.'

    def as_warning(self) -> str:
        return f'{self._text} kernels="auto" will take the plain path, which is slower.'


class Variant(NamedTuple):
    rule: Rule
    width: int
    device: torch.device
    dtype: torch.dtype  # of the streams
    mixer_dtypes: tuple[torch.dtype, ...] = (torch.float32,) * 3  # and those of a norm's gain and offset
    branch_dtype: torch.dtype | None = None
    blends: tuple[bool, ...] = ()  # for each write from the block's start to the step's own, whether it has a blend
    is_last: bool = False  # of its chain, so only the read has a gradient
    tf32: bool = False

    def __str__(self) -> str:
        dtypes = f"{self.dtype} streams" + f" and {self.branch_dtype} branches" * bool(self.blends)
        return f"{self.rule.streams} × {self.width} {dtypes} on {self.device}".replace("torch.", "")


def uses_tf32(dtype: torch.dtype, branch_dtype: torch.dtype | None) -> bool:
    """Whether products with float32 streams may be rounded. Beside a 16-bit branch, the model's own already are."""
    if dtype is not torch.float32:
        return False
    # This follows torch.set_float32_matmul_precision, whose own getter raises once the newer setting is used.
    return (branch_dtype or dtype).itemsize == 2 or torch.backends.cuda.matmul.fp32_precision == "tf32"


class Sample(NamedTuple):
    """The arguments of a step in both directions."""

    rule: Rule
    base: Tensor
    branches: list[Tensor]
    gates: list[Tensor]
    blends: list[Blend | None]
    streams: Tensor  # the base after all writes but the last
    mixer: list[Tensor]  # then a norm's gain and offset
    seeds: list[Tensor | None]  # the gradients of the written streams, the read and the gates

    @classmethod
    def of(cls, variant: Variant) -> "Sample":
        """On the CPU, from a generator of its own."""
        rule, width, dtype, generator = variant.rule, variant.width, variant.dtype, torch.Generator().manual_seed(0)
        n, real = rule.streams, definition.coefficient_dtype(dtype)

        def draw(*shape: int, std: float = 1.0, dtype: torch.dtype | None = dtype) -> Tensor:
            return (std * torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")).to(dtype)

        base = streams = draw(TOKENS, n, width)
        if rule.compact:
            streams = definition.restored(base := definition.compact(base))
        branches = [draw(TOKENS, width, dtype=variant.branch_dtype) for _ in variant.blends]
        gates = [draw(TOKENS, rule.gates, dtype=real).sigmoid() * 1.5 / n for _ in variant.blends]
        blends = [(draw(std=0.1, dtype=real) + 0.7, draw(TOKENS, width)) if has else None for has in variant.blends]
        for branch, gate, blend in zip(branches[:-1], gates, blends, strict=False):
            streams = definition.write(streams, branch, gate.double(), *(blend or ()))
        (weight, bias, scale, *affine), shapes = variant.mixer_dtypes, rule.shapes(width)
        mixer = [draw(*shapes[0], std=(n * width) ** -0.5, dtype=weight), draw(*shapes[1], dtype=bias)]
        mixer.append(draw(*shapes[2], std=0.1, dtype=scale) + 0.8)
        mixer += [draw(width, dtype=item) for item in affine]
        # The gates' gradient is a sum over the width, and would be lost beside the read's if it were smaller.
        seeds = [draw(TOKENS, n, width), draw(TOKENS, width, dtype=rule.read_as(dtype))]
        seeds.append(draw(TOKENS, rule.next_gates, std=width**0.5, dtype=real))
        given = [bool(branches) and not variant.is_last, True, not variant.is_last]
        chosen = [seed if is_given else None for seed, is_given in zip(seeds, given, strict=True)]
        return cls(rule, base, branches, gates, blends, streams, mixer, chosen)

    def to(self, device: torch.device, tokens: int = TOKENS) -> "Sample":
        """With its tokens repeated until there are so many."""
        rows = torch.arange(tokens, device="cpu") % TOKENS
        moved = tree_map_only(Tensor, lambda item: item.to(device), self)
        repeated = tree_map_only(Tensor, lambda item: item[rows] if item.ndim else item, moved._replace(mixer=[]))
        return repeated._replace(mixer=moved.mixer)

    def forward(self, path: KernelPath) -> tuple[Any, ...]:
        branch, gates, blend = (items[-1] if items else None for items in (self.branches, self.gates, self.blends))
        return path.forward(self.streams, branch, gates, *self.mixer[:3], self.rule, blend, self.mixer[3:])

    def backward(self, path: KernelPath, statistics: Tensor) -> tuple[Any, ...]:
        blends = self.blends if any(self.blends) else []
        saved = self.base, self.branches, self.gates, *self.mixer[:3], statistics
        return path.backward(*saved, *self.seeds, self.rule, blends, self.mixer[3:])


class Error(NamedTuple):
    """Of one result, as a share of its largest value."""

    name: str
    size: float
    tolerance: float

    @property
    def is_tolerable(self) -> bool:
        return self.size <= self.tolerance  # which NaN is not


def _named(sample: Sample, results: Sequence[Tensor | None]) -> dict[str, Tensor]:
    outputs = ["written streams", "read", "gates", *["kept streams"] * sample.rule.compact]
    blend = ["blend's factor", "blend's shift"] * any(sample.blends[-1:])
    inputs = ["streams", "branch", "write's gates", "weight", "bias", "scale", *blend, "norm's gain", "norm's offset"]
    pairs = zip([*outputs, *(f"gradient of the {name}" for name in inputs)], results, strict=False)
    return {name: item.detach().cpu() for name, item in pairs if item is not None and item.numel()}


def _by_definition(sample: Sample) -> dict[str, Tensor]:
    own = (sample.branches[-1], sample.gates[-1], sample.blends[-1]) if sample.branches else (None, None, None)
    inputs = [sample.streams, *own[:2], *sample.mixer[:3]], list(own[2] or ()), sample.mixer[3:]
    first, blend, affine = tree_map_only(Tensor, lambda item: item.double().requires_grad_(), inputs)
    (streams, branch, gates, weight, bias, scale), leaves = first, [*first, *blend, *affine]
    with torch.enable_grad():
        after = streams if branch is None else definition.write(streams, branch, gates, *blend)
        outputs = after, *definition.read(after, weight, bias, scale, sample.rule, gates, affine)
        terms = [(output * seed).sum() for output, seed in zip(outputs, sample.seeds, strict=True) if seed is not None]
        present = [leaf for leaf in leaves if leaf is not None]
        found = iter(torch.autograd.grad(terms, present, materialize_grads=True))
    gradients = [None if leaf is None else next(found) for leaf in leaves]
    kept = [definition.compact(sample.streams)] * sample.rule.compact
    return _named(sample, [None if branch is None else after, *outputs[1:], *kept, *gradients])


def errors(variant: Variant, path: KernelPath) -> list[Error]:
    """Of each result of a step, forward and backward, against autograd on the definition in float64."""
    sample = Sample.of(variant)
    moved = sample.to(variant.device)
    outputs = list(moved.forward(path))
    gradients = moved.backward(path, outputs.pop(3))
    actual, expected = _named(sample, [*outputs, *gradients]), _by_definition(sample)
    scales = {name: float(value.abs().max()) for name, value in expected.items()}
    # These sums of a few numbers may nearly cancel, so they are measured against what they are sums of.
    for name, terms in (("scale", "bias"), ("blend's factor", "blend's shift")):
        if (key := f"gradient of the {name}") in scales:
            scales[key] = max(scales[key], float(expected[f"gradient of the {terms}"].norm()))
    found = []
    for name, value in expected.items():
        size = float((actual[name].double() - value).abs().max()) / (scales[name] or 1) if name in actual else math.inf
        dtypes = variant.dtype, variant.rule.read_as(variant.dtype), actual.get(name, value).dtype
        is_rounded = variant.tf32 or any(dtype.itemsize < 4 for dtype in dtypes)
        found.append(Error(name, size, ROUNDED if is_rounded else EXACT))
    return found

"""The arithmetic of a diagnosis. The gains are the "Amax gain magnitudes" of arXiv 2512.24880, section 3.1."""

import torch
from torch import Tensor

from mhc_compile.tools.diagnosis.records import Span


def compose(matrices: list[Tensor]) -> dict[tuple[int, int], Span]:
    """Every range of a chain's matrices, each ``[tokens, n, n]``. A later site multiplies from the left."""
    spans: dict[tuple[int, int], Span] = {}
    products = matrices[0].new_empty(0, *matrices[0].shape)
    for last, matrix in enumerate(matrices):
        products = torch.cat([matrix @ products, matrix[None]])
        spans |= {(first, last): span for first, span in enumerate(_measure(products))}
    return spans


def _measure(products: Tensor) -> list[Span]:
    """The token averages of ``[ranges, tokens, n, n]``."""
    n = products.shape[-1]
    products = products.movedim(1, -1).contiguous()  # reductions over n values are slow along the innermost axis
    rows, columns = products.sum(2), products.sum(1)
    figures = (
        rows.abs().amax(1),
        columns.abs().amax(1),
        products.abs().sum(2).amax(1),
        torch.cat([(rows - 1).abs(), (columns - 1).abs(), -products.flatten(1, 2)], 1).amax(1),
        ((products - columns[:, None] / n).square().sum((1, 2)) / (n - 1)).sqrt(),
    )
    means = torch.stack(figures, 1).mean(-1).tolist()
    return [Span(matrix, *values) for matrix, values in zip(products.mean(-1).cpu(), means, strict=True)]


def spread(streams: Tensor) -> float:
    """‖X − the mean stream‖ / ‖X‖: 0 where the streams are equal, and at most 1."""
    streams = streams.to(torch.promote_types(streams.dtype, torch.float32))
    apart = (streams - streams.mean(-2, keepdim=True)).flatten(-2).norm(dim=-1)
    return (apart / streams.flatten(-2).norm(dim=-1).clamp_min(torch.finfo(streams.dtype).tiny)).mean().item()

"""One chain's coefficients, gathered read by read as the model runs."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from mhc_compile.compat import modes
from mhc_compile.definition import Rule
from mhc_compile.tools.diagnosis import figures
from mhc_compile.tools.diagnosis.records import Chain, Site


@contextlib.contextmanager
def plain_arithmetic(like: Tensor) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(like.device.type, enabled=False), modes.only(None):
        yield


def _order(gates: Tensor) -> Tensor:
    """The tokens, sorted by a hash of their gates.

    The trunk may transpose its tokens between two sites. Their gates move with them, bit for bit, so
    sorting by the gates on both sides pairs them up again. Tokens with equal gates keep their order.
    """
    bits = gates.reshape(-1, gates.shape[-1]).float().cpu().contiguous().view(torch.int32)
    factors = torch.randint(2**62, bits.shape[-1:], generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * factors).sum(-1).argsort(stable=True)


class Trace:
    def __init__(self, rule: Rule, mixer: str, pre: Tensor, gates: Tensor, mask: Tensor | None) -> None:
        """Begin with the opening read. ``mask`` has a flag for each of its tokens that counts."""
        self.rule, self._counts = (
            rule,
            torch.ones(gates[..., 0].numel(), dtype=torch.bool, device="cpu") if mask is None else mask,
        )
        self._matrices: list[Tensor] = []  # [tokens, n, n], with the tokens in the order of the opening read
        self._sites: list[dict[str, Any]] = []
        self._read(mixer, pre, gates, torch.arange(gates[..., 0].numel(), device="cpu"))

    def __len__(self) -> int:
        return len(self._sites)

    def __copy__(self) -> "Trace":
        twin = object.__new__(Trace)
        vars(twin).update(vars(self), _matrices=list(self._matrices), _sites=list(self._sites))
        return twin

    def _read(self, mixer: str, pre: Tensor, gates: Tensor, tokens: Tensor) -> None:
        self._mixer, self._pre = mixer, _mean(pre, self._counts[tokens])
        self._tokens = tokens[_order(gates)]

    def add_site(
        self, name: str, module: str, source: str, used: Tensor, written: Tensor, pre: Tensor, gates: Tensor
    ) -> None:
        """A write that ``used`` the last read's gates, and the read after it, which gave ``pre`` and ``gates``."""
        n, used = self.rule.streams, used.reshape(-1, used.shape[-1])
        tokens = self._tokens[_order(used).argsort()]
        counts = self._counts[tokens]
        if self.rule.mixing == "identity":
            matrix = torch.eye(n, dtype=used.dtype, device=used.device)[None]
        else:
            matrix = used[tokens.argsort()[self._counts], n : n + n * n].unflatten(-1, (n, n))
        self._matrices.append(matrix.to(self._matrices[0]) if self._matrices else matrix)
        self._sites.append(
            {
                "name": name,
                "module": module,
                "source": source,
                "mixer": self._mixer,
                "pre": self._pre,
                "post": _mean(used[:, :n], counts),
                "spread": figures.spread(written.reshape(-1, *written.shape[-2:])[counts]),
            }
        )
        self._read(name, pre, gates, tokens)

    def finish(self) -> Chain:
        """The last read's gates are never used, so its matrix belongs to no site."""
        with plain_arithmetic(self._matrices[0]):
            spans = figures.compose(self._matrices)
        sites = [Site(**vars(spans[index, index]), **own) for index, own in enumerate(self._sites)]
        return Chain(sites, spans, self._pre, self.rule.mixing, int(self._counts.sum()))


def _mean(values: Tensor, counts: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1])[counts].mean(0).cpu()

"""One chain's coefficients, gathered read by read as the model runs."""

from typing import Any

import torch
from torch import Tensor

from mhc_compile.definition import Rule
from mhc_compile.tools.diagnosis import figures
from mhc_compile.tools.diagnosis.records import Chain, Site


def _order(gates: Tensor) -> Tensor:
    """The tokens, sorted by a hash of their gates.

    The trunk may transpose its tokens between two sites. Their gates move with them, bit for bit, so
    sorting by the gates on both sides pairs them up again. Tokens with equal gates keep their order.
    """
    bits = gates.reshape(-1, gates.shape[-1]).float().cpu().contiguous().view(torch.int32)
    factors = torch.randint(2**62, bits.shape[-1:], generator=torch.Generator().manual_seed(0), device="cpu")
    return (bits * factors).sum(-1).argsort(stable=True)


class Trace:
    def __init__(self, rule: Rule, mixer: str, pre: Tensor, gates: Tensor) -> None:
        """Begin with the opening read."""
        self.rule = rule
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
        self._mixer, self._pre = mixer, _mean(pre)
        self._tokens = tokens[_order(gates)]

    def add_site(
        self, name: str, module: str, source: str, used: Tensor, written: Tensor, pre: Tensor, gates: Tensor
    ) -> None:
        """A write that ``used`` the last read's gates, and the read after it, which gave ``pre`` and ``gates``."""
        n, used = self.rule.streams, used.reshape(-1, self.rule.gates)
        tokens = self._tokens[_order(used).argsort()]
        if self.rule.mixing == "identity":
            matrix = torch.eye(n, dtype=used.dtype, device=used.device)[None]
        else:
            matrix = used[tokens.argsort(), n : n + n * n].unflatten(-1, (n, n))
        self._matrices.append(matrix.to(self._matrices[0]) if self._matrices else matrix)
        self._sites.append(
            {
                "name": name,
                "module": module,
                "source": source,
                "mixer": self._mixer,
                "pre": self._pre,
                "post": _mean(used[:, :n]),
                "spread": figures.spread(written),
            }
        )
        self._read(name, pre, gates, tokens)

    def finish(self) -> Chain:
        """The last read's gates are never used, so its matrix belongs to no site."""
        spans = figures.compose(self._matrices)
        sites = [Site(**vars(spans[index, index]), **own) for index, own in enumerate(self._sites)]
        return Chain(sites, spans, self._pre, self.rule.mixing, len(self._tokens))


def _mean(values: Tensor) -> Tensor:
    return values.reshape(-1, values.shape[-1]).mean(0).cpu()

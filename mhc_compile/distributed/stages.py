"""Pipeline stages that send and receive the streams beside the hidden state."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from mhc_compile.compat import modes, modules, tensors
from mhc_compile.definition import Rule, coefficient_dtype
from mhc_compile.errors import MHCError
from mhc_compile.model.plan import OUTSIDE, Slot, plan_of
from mhc_compile.runtime import contexts, states
from mhc_compile.runtime.calls import serials
from mhc_compile.runtime.matching import Site
from mhc_compile.runtime.states import ChainPosition, StreamState


class _Crossing(NamedTuple):
    """A chain that passes from one stage to the next."""

    position: int  # of its last site before the cut
    next: Slot  # its first site after the cut
    rule: Rule


class Stage(nn.Module):
    """``parts[index]`` as a module for ``PipelineStage``, where ``parts`` is a prepared model cut in order.

    Only that part is kept; the others, which may be on the meta device, tell which chains cross its ends. A part
    takes and returns the hidden state first, or with several chains, their hidden states in the chains' order.
    The stage appends each one's streams and gates to its outputs, and takes them off its inputs.
    """

    sends_streams = True  # so a pass inside it keeps its last ones

    def __init__(self, parts: Iterable[nn.Module], index: int) -> None:
        super().__init__()
        parts = list(parts) if isinstance(parts, Iterable) else []
        if type(index) is not int or not 0 <= index < len(parts) or not all(isinstance(p, nn.Module) for p in parts):
            raise MHCError("Stage takes the list of all the pipeline's modules, in order, and an index into it.")
        sites = [_sites(part) for part in parts]
        _check_order(sites)
        self.part, self.index = parts[index], index
        self._incoming, self._outgoing = _crossings(sites, index), _crossings(sites, index + 1)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        output = self.part(*(self._receive(args) if self._incoming else args), **kwargs)
        return self._send(output) if self._outgoing else output

    @torch.compiler.disable
    @modes.only(None)
    def _receive(self, args: Sequence[Any]) -> Sequence[Any]:
        own = len(args) - 2 * len(self._incoming)
        for count, (position, slot, rule) in enumerate(self._incoming):
            message = (args[count], *args[own + 2 * count : own + 2 * count + 2]) if own >= len(self._incoming) else ()
            if not message or not _fits(message, slot, rule):
                raise MHCError(
                    f"Pipeline stage {self.index} continues an mHC chain, but no streams reach it. Wrap every stage "
                    "in mhc_compile.Stage(parts, index), and pass all of one stage's outputs to the next."
                )
            hidden, streams, gates = message
            if gates.dtype != coefficient_dtype(streams.dtype):
                raise MHCError(
                    f"The gates that reach pipeline stage {self.index} were cast to {gates.dtype}. Under FSDP2, give "
                    "the stage itself MixedPrecisionPolicy(..., cast_forward_inputs=False)."
                )
            # Ops on the trunk may have run on either side of the cut.
            kinds = frozenset(slot.trunk or ())
            serial = next(serials)
            at = ChainPosition(slot.chain, position, slot.axis, slot.width, rule, serial, serial, serial, kinds)
            states.send(hidden, StreamState(at, streams, gates, hidden))
            contexts.current().tape.entries.pop(id(hidden), None)
        return args[:own]

    @torch.compiler.disable
    @modes.only(None)
    def _send(self, output: Any) -> tuple[Any, ...]:
        outputs = list(output) if isinstance(output, tuple | list) else [output]
        extra: list[Tensor] = []
        for count, (_, slot, _) in enumerate(self._outgoing):
            hidden = outputs[count] if count < len(outputs) else None
            found = states.receive(hidden) if isinstance(hidden, Tensor) else None
            if not isinstance(found, StreamState) or (found.at.chain, found.at.axis) != (slot.chain, slot.axis):
                self._fail_to_send(count, found)
            extra += found.streams, found.gates
            outputs[count] = _own_memory(outputs[count])
        return (*outputs, *map(_own_memory, extra))

    def _fail_to_send(self, count: int, found: object) -> NoReturn:
        cause = (
            f"has lost its streams, because {found}" if isinstance(found, str) else "is not that chain's hidden state"
        )
        raise MHCError(
            f"An mHC chain continues after pipeline stage {self.index}, but the stage's output {count} {cause}. "
            "Return the last block's output first and unchanged."
        )


def require_uncut(site: Site) -> None:
    """Refuse to open a chain in a module that has lost some of its branches, as if to another stage.

    Each stage's copy would hold the opening mixer, so none would miss the streams.
    """
    owner = site.opener and site.opener[0]
    for slot, _ in _sites(owner, recurse=False) if owner else ():
        if slot.branch and slot.branch != OUTSIDE and modules.child(owner, slot.branch) is None:  # type: ignore[arg-type]
            raise MHCError(
                f"{type(owner).__name__} has an mHC site around '{slot.branch}', which has been removed. A "
                "module whose code holds residual adds must lie in one pipeline stage. Put the adds in blocks."
            )


Sites = list[tuple[Slot, Rule]]


def _sites(part: nn.Module, recurse: bool = True) -> Sites:
    plans = filter(None, map(plan_of, part.modules() if recurse else [part]))
    return [(slot, plan.architecture.rule) for plan in plans for slot in plan.slots]


def _check_order(sites: Sequence[Sites]) -> None:
    last: dict[int, int] = {}
    for index, part in enumerate(sites):
        if any(slot.position <= last.get(slot.chain, -1) for slot, _ in part):
            raise MHCError(
                f"Pipeline stage {index} holds mHC sites that do not come after those of the stages before it. Call "
                "mhc_compile.prepare once, on the whole model, and cut it in order. A module whose code holds "
                "residual adds must lie in one stage only."
            )
        for slot, _ in part:
            last[slot.chain] = max(slot.position, last.get(slot.chain, -1))


def _crossings(sites: Sequence[Sites], cut: int) -> list[_Crossing]:
    """The chains that have sites both before the stage number ``cut`` and from it on."""
    before = [slot for part in sites[:cut] for slot, _ in part]
    after = sorted((site for part in sites[cut:] for site in part), key=lambda site: site[0].position)
    result = []
    for chain in sorted({slot.chain for slot in before} & {slot.chain for slot, _ in after}):
        position = max(slot.position for slot in before if slot.chain == chain)
        result.append(_Crossing(position, *next(site for site in after if site[0].chain == chain)))
    return result


def _fits(message: Sequence[Any], slot: Slot, rule: Rule) -> bool:
    if not all(isinstance(item, Tensor) for item in message) or message[0].ndim < -slot.axis:
        return False
    hidden, streams, gates = (list(tensors.local(item).shape) for item in message)
    del hidden[slot.axis]
    return streams == [*hidden, rule.streams, slot.width] and gates == [*hidden, rule.gates]


def _own_memory(tensor: Tensor) -> Tensor:
    """Sends need contiguous tensors, and a split backward detaches outputs in place, which a view refuses."""
    if tensor.is_contiguous() and tensors.base(tensor) is tensor:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)

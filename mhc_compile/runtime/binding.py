"""One call of one graph: the layout that it needs, the tensors to pass, and what it changes when it runs."""

import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile.compat import modules, tensors
from mhc_compile.errors import MHCError, MHCWarning
from mhc_compile.model import mixers, optimizers
from mhc_compile.model.plan import plan_of
from mhc_compile.passes.layout import Arrival, Layout, Spec
from mhc_compile.runtime import carry, growth, guards, session
from mhc_compile.runtime.carry import Carry
from mhc_compile.runtime.resolve import Resolver

_synchronised: weakref.WeakKeyDictionary[nn.Module, set[int]] = weakref.WeakKeyDictionary()


def _spec(tensor: Tensor, shape: tuple[int, ...]) -> Spec:
    return Spec(shape, tensor.dtype, tensor.device, tensor.requires_grad, tensors.placement(tensor))


class Binding:
    def __init__(self, resolved: Resolver) -> None:
        self.resolved, self.scene = resolved, resolved.scene
        self.sizes: dict[int, int] = {}  # in a trial run: the symbolic sizes of this call, by graph input
        self._grown = not resolved.draft.plans
        self._parameters = [self._mixer(owner, name) for owner, name in resolved.mixers]
        exits = {item.output: item.link for item in self.scene.outline.exits}
        used = {position for position, _ in resolved.consumed} | {exits[output].input for output in resolved.departures}
        self._arrivals: dict[int, tuple[Carry, int]] = {
            position: found
            for position, found in sorted(self.scene.received.items())
            if position in used and isinstance(found, tuple)
        }
        self.layout = Layout(
            tuple(placed.connection for placed in resolved.placed.values()),
            tuple(map(self._specs, resolved.mixers, self._parameters)),
            tuple(
                Arrival(
                    position,
                    axis,
                    _spec(item.streams, item.streams.shape[-2:]),
                    _spec(item.gates, item.gates.shape[-1:]),
                )
                for position, (item, axis) in self._arrivals.items()
            ),
            tuple(resolved.departures),
        )
        self._check_synchronised()

    @staticmethod
    def _mixer(owner: nn.Module, name: str) -> list[Tensor] | None:
        found = [getattr(owner, f"{name}_{part}", None) for part in mixers.PARTS]
        return None if found[0] is None else found  # type: ignore[return-value]

    def _specs(self, mixer: tuple[nn.Module, str], parameters: list[Tensor] | None) -> tuple[Spec, ...]:
        if parameters is not None:
            return tuple(_spec(parameter, parameter.shape) for parameter in parameters)
        owner, name = mixer
        draft = self.resolved.draft
        if owner not in draft.plans:
            raise MHCError(
                f"{type(owner).__name__} has lost its parameter {name}_weight. Reload the model with mhc_compile.load."
            )
        plan = draft.plans[owner]
        width = next(width for other, _, width in plan.mixers if other == name)
        return tuple(
            Spec(shape, torch.float32, draft.devices[owner], True)
            for shape in mixers.shapes(plan.architecture.rule, width)
        )

    def _check_synchronised(self) -> None:
        ddp = self.scene.stack.ddp
        if ddp is None:
            return
        if ddp not in _synchronised:
            _synchronised[ddp] = {id(parameter) for parameter in modules.synchronised_by(ddp)}
        own = (item for mixer in self._parameters for item in mixer or () if isinstance(item, nn.Parameter))
        if any(item.requires_grad and id(item) not in _synchronised[ddp] for item in own):
            raise MHCError(growth.UNPREPARED)

    def mixer_paths(self, model: nn.Module | None = None) -> list[str]:
        """The key of each mixer in the state dict of ``model``, or else of its own root, without the last part."""
        resolved = self.resolved
        roots = {placed.owner: placed.holder.module for placed in resolved.placed.values()}
        paths = []
        for owner, name in resolved.mixers:
            root = model or roots.get(owner) or next(filter(None, roots.values()), owner)
            paths.append(f"{resolved.draft.path(root, owner) or ''}.{name}".lstrip("."))
        return paths

    def grow(self) -> None:
        """Attach the mixers that this call adds, and hand them to the optimizers."""
        if self._grown:
            return
        resolved, trial = self.resolved, session.active.get()
        if trial is not None:
            for root in resolved.draft.roots.values():
                trial.protect(root)
        for root, added in resolved.draft.apply().items():
            if trial is not None:
                trial.added.setdefault(root, []).extend(added)
            elif added:
                invocation = self.scene.stack.invocation
                invocation.optimizers = optimizers.live() if invocation.optimizers is None else invocation.optimizers
                optimizers.join(root, added, invocation.optimizers)
        self._grown, self._parameters = True, [self._mixer(owner, name) for owner, name in resolved.mixers]

    def run(self, compiled: Callable[..., Any], args: Sequence[Any]) -> Sequence[Any]:
        self.grow()
        self._record()
        extra = [parameter for mixer in self._parameters for parameter in mixer or ()]
        for position, (item, axis) in self._arrivals.items():
            item.taken = True
            extra += carry.aligned(item, args[position], axis)
        outputs = compiled(*args, *extra)
        return self._send(list(outputs), args) if self.layout.departures else outputs

    def _record(self) -> None:
        """Advance the calls on the stack past this graph."""
        resolved, stack = self.resolved, self.scene.stack
        for call, progress in self.scene.advanced.items():
            call.progress = progress
        for call in resolved.vouched:
            call.vouched = True
        for position, owner in resolved.consumed:
            self._arrivals[position][0].consumers.add(id(owner))
        for position, opening in resolved.openings if torch.is_grad_enabled() else ():
            tensor = self.scene.inputs[position]
            others = (
                note
                for note in carry.openings.get(tensor) or ()
                if (note.owner, note.opener) != (opening.owner, opening.opener)
            )
            carry.openings.put(tensor, (*others, opening))
        if resolved.placed or self.scene.outline.last_layer is not None:
            path = (
                stack.calls if self.scene.outline.last_layer is None else self.scene.path(self.scene.outline.last_layer)
            )
            for depth, call in enumerate(stack.calls):
                call.branch = (
                    None if self.scene.outline.last_layer is None else path[min(depth + 1, len(path) - 1)].module
                )
        if resolved.placed:
            stack.invocation.read = None
            for call in (stack.invocation, *stack.calls):
                call.has_sites = True
        for site in resolved.cut:
            warnings.warn(
                f"The residual add at {site.lines[-1]} stays plain: a graph break cuts its branch before a chain has "
                "opened. Remove the break (TORCH_LOGS=graph_breaks shows it) before the mixers are attached.",
                MHCWarning,
                stacklevel=2,
            )
        if resolved.placed or any(plan_of(call.module) for call in stack.calls):
            stack.invocation.found[0] = True
            self._cover()

    def _cover(self) -> None:
        """Mark the modules that have now run to their end: from the next call on, the plan is final for them."""
        scene, trial = self.scene, session.active.get()
        fresh = [module for module in scene.called if guards.COVERED not in module.__dict__]
        if any(guards.COVERED not in vars(call.module) for call in scene.stack.calls[-1:]):
            fresh += [call.module for call in [scene.returning_call()] if call is not None and call.module is not None]
        for module in fresh:
            if trial is not None:
                trial.protect(module)
            vars(module)[guards.COVERED] = scene.stack.invocation.token

    def _send(self, outputs: list[Any], args: Sequence[Any]) -> list[Any]:
        """File each departure's streams under its output."""
        departures, own = self.resolved.departures, len(outputs) - 2 * len(self.layout.departures)
        for count, (position, run) in enumerate(departures.items()):
            tensor = outputs[position]
            if tensor.is_inference() and not any(_is_alias(tensor, item) for item in args):
                with torch.inference_mode(False):  # an ordinary tensor, so that an in-place edit is noticed
                    tensor = outputs[position] = tensor.clone()
            streams, gates = outputs[own + 2 * count : own + 2 * count + 2]
            carry.send(tensor, run, streams, gates, self.scene.stack.reentrant)
        return outputs[:own]

    def note_reads(self, args: Sequence[Any], outputs: Sequence[Any]) -> None:
        """Remember which tensors a layer has read. One that is added to later is the skip of a cut site."""
        outline, invocation = self.scene.outline, self.scene.stack.invocation
        if invocation.read is None:
            invocation.read = weakref.WeakValueDictionary()
        read = [
            *(args[position] for position in outline.layer_inputs),
            *(outputs[position] for position in outline.layer_outputs),
        ]
        invocation.read.update({id(tensor): tensor for tensor in read if isinstance(tensor, Tensor)})


def _is_alias(tensor: Tensor, other: object) -> bool:
    return isinstance(other, Tensor) and tensors.storage_id(other) == tensors.storage_id(tensor)

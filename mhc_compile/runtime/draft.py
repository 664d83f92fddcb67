"""The plans as they would be after a graph has run. A draft changes nothing until it is applied."""

import inspect
from dataclasses import replace

import torch
from torch import nn

from mhc_compile.compat import modules
from mhc_compile.model import attach
from mhc_compile.model.plan import Plan, Slot, plan_of
from mhc_compile.passes.nodes import Line
from mhc_compile.runtime import guards
from mhc_compile.runtime.calls import Call


class Draft:
    def __init__(self) -> None:
        self.plans: dict[nn.Module, Plan] = {}
        self.devices: dict[nn.Module, torch.device] = {}
        self.roots: dict[nn.Module, nn.Module] = {}  # for each changed module, the model that it belongs to
        self.founded: set[Call] = set()  # the calls whose modules become roots
        self._paths: dict[nn.Module, dict[nn.Module, str]] = {}
        self._lengths: dict[Call, dict[int, int]] = {}

    def plan(self, module: nn.Module | None) -> Plan | None:
        return self.plans.get(module) or plan_of(module) if self.plans else plan_of(module)  # type: ignore[arg-type]

    def put(self, module: nn.Module, plan: Plan, root: nn.Module, device: torch.device) -> None:
        self.plans[module], self.roots[module], self.devices[module] = plan, root, device

    def path(self, root: nn.Module, module: nn.Module | None) -> str | None:
        if root not in self._paths:
            self._paths[root] = {item: modules.plain_path(name) for name, item in root.named_modules()}
        return self._paths[root].get(module)  # type: ignore[arg-type]

    def opener(self, model: nn.Module | None, chain: int) -> tuple[nn.Module, str] | None:
        """The owner and name of a chain's opening mixer, if it lies in ``model``."""
        for module, plan in self.members(model):
            for index, name in plan.openings.items():
                if plan.slots[index].chain == chain:
                    return module, name
        return None

    def members(self, model: nn.Module | None) -> list[tuple[nn.Module, Plan]]:
        """The planned modules of a model. A model inside it that has its own root numbers its own chains."""
        found, pending, seen = [], [] if model is None else [model], set()
        while pending:
            module = pending.pop()
            plan = self.plan(module)
            if module not in seen and (module is model or plan is None or not plan.root):
                seen.add(module)
                found += [(module, plan)] if plan is not None else []
                pending += reversed(list(module.children()))
        return found

    def is_planned(self, model: nn.Module) -> bool:
        return self.plan(model) is not None or bool(self.members(model))

    def is_founding(self, call: Call) -> bool:
        return call.founding or call in self.founded

    def chain_lengths(self, holder: Call) -> dict[int, int]:
        if holder not in self._lengths:
            lengths = self._lengths[holder] = dict.fromkeys(holder.progress.opened, 0)
            for _, plan in self.members(holder.module):
                for slot in plan.slots:
                    lengths[slot.chain] = max(lengths.get(slot.chain, 0), slot.position + 1)
        return self._lengths[holder]

    def sibling_chain(self, holder: Call, owner: nn.Module, width: int, opened: set[int]) -> int | None:
        """A chain that has not opened in this pass, of blocks like this one: LayerDrop skipped this one before."""
        if holder.module is None or plan_of(owner) is not None:
            return None

        def family(module: nn.Module) -> tuple[type, list[str]]:
            assert holder.module is not None
            parts = (self.path(holder.module, module) or "").split(".")
            last = max((index for index, part in enumerate(parts) if part.isdigit()), default=None)
            return type(module), [part for index, part in enumerate(parts) if index != last]

        if opened.issuperset(self.chain_lengths(holder)):
            return None
        relatives = (plan for module, plan in self.members(holder.module) if family(module) == family(owner))
        first = (slot for plan in relatives for slot in plan.slots[:1])
        return next((slot.chain for slot in first if slot.chain not in opened and slot.width == width), None)

    def add_slot(
        self, owner: nn.Module, slot: Slot, lines: tuple[Line, ...], blank: Plan, root: nn.Module, device: torch.device
    ) -> int:
        plan = self.plan(owner) or blank
        holding = next((line.function for line in reversed(lines) if defines(type(owner), line)), "forward")
        methods = plan.methods if holding in ("forward", "__call__", *plan.methods) else (*plan.methods, holding)
        self.put(owner, replace(plan, slots=(*plan.slots, slot), methods=methods), root, device)
        return len(plan.slots)

    def apply(self) -> dict[nn.Module, list[tuple[nn.Module, nn.Parameter]]]:
        """Attach the drafted plans. Returns the new parameters with their owners, for each model."""
        added: dict[nn.Module, list[tuple[nn.Module, nn.Parameter]]] = {root: [] for root in self.roots.values()}
        for module, plan in self.plans.items():
            added[self.roots[module]] += [
                (module, item) for item in attach.set_plan(module, plan, self.devices[module])
            ]
        for root in added:
            guards.guard_tree(root)
        for call in self.founded:
            call.founding = True
        return added


def defines(cls: type, line: Line) -> bool:
    """Whether a source line lies in an instance method of the class."""
    for base in cls.__mro__:
        method = vars(base).get(line.function)
        code = getattr(inspect.unwrap(method), "__code__", None) if inspect.isfunction(method) else None
        if code is not None and code.co_filename == line.file and any(line.number == n for *_, n in code.co_lines()):
            return True
    return False

"""The connection as a module, for models that wire mHC by hand."""

from typing import Any

import torch
from torch import Tensor, nn

from mhc_compile import eager_ops, kernels, mixings, ops
from mhc_compile.compat import modes, tensors
from mhc_compile.definition import Rule
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.options import Architecture, Tuning


@torch.compiler.assume_constant_result
def _choose(requested: str, device: torch.device, dtype: torch.dtype, rule: str) -> str:
    return kernels.choose(requested, device, dtype, Rule.parse(rule))


@torch.compiler.assume_constant_result
def _parts(rule: str, width: int) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple(mixers.parts(Rule.parse(rule), width).items())


@torch.compiler.assume_constant_result
def _checked(*step: Any) -> str:
    return ops.checked_path(*step)


@torch.compiler.assume_constant_result
def _is_exporting() -> bool:
    """The Dynamo of torch 2.11 answers True for any compile, if it is asked directly."""
    return torch.compiler.is_exporting()


@torch.compiler.assume_constant_result
def _digest() -> str:
    return ops.source_digest()


class HyperConnection(nn.Module):
    """One mixer: it writes a branch's output into the streams, and reads the next branch's input from them.

    ``place`` is its number in the chain. Fresh mixers favour each stream in turn, which lets the streams grow apart.
    """

    bias: nn.Parameter
    weight: Any  # these two are None if it is static
    scale: Any

    def __init__(
        self,
        width: int,
        place: int,
        *,
        streams: int = 4,
        mixing: str = "sinkhorn",
        iterations: int = 20,
        single_pass: bool = False,
        static: bool = False,
        kernels: str = "auto",
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        for name, value, least in (("width", width, 1), ("place", place, 0), ("streams", streams, 2)):
            if type(value) is not int or value < least:
                raise MHCError(f"HyperConnection needs a whole number of at least {least} as {name}, not {value!r}.")
        self.width, self.place = width, place
        self.rule = Architecture(streams, mixing, iterations, single_pass=single_pass, static=static).rule
        self.kernels, self._rule_text = Tuning(kernels=kernels).kernels, self.rule.text
        values = mixers.initial_values(self.rule, place, width, device or torch.get_default_device())
        own = dict(zip(mixers.parts(self.rule), map(nn.Parameter, values), strict=True))
        for part in mixers.PARTS:
            self.register_parameter(part, own.get(part))

    @property
    def mixer_parameters(self) -> list[Tensor]:
        return [self.bias] if self.weight is None else [self.weight, self.bias, self.scale]

    def __getstate__(self) -> dict[str, Any]:
        registered = self.rule.registered
        return super().__getstate__() | ({} if registered is None else {"_fingerprint": registered.fingerprint})

    def __setstate__(self, state: dict[str, Any]) -> None:
        rule, fingerprint = state["rule"], state.pop("_fingerprint", None)
        if fingerprint is not None and rule.key not in mixings.by_key:
            mixings.require_unchanged(rule.mixing, rule.streams, fingerprint)
            rule = rule._replace(key=mixings.of(rule.mixing, rule.streams).key)
        super().__setstate__(state | {"rule": rule, "_rule_text": rule.text})

    @torch.no_grad()
    def reset_parameters(self) -> None:
        values = mixers.initial_values(self.rule, self.place, self.width, self.bias.device)
        for parameter, value in zip(self.mixer_parameters, values, strict=True):
            parameter.copy_(value)

    def widen(self, hidden: Tensor) -> Tensor:
        """``[..., C]`` as n equal streams ``[..., n, C]``, without a copy."""
        return hidden.unsqueeze(-2).expand(*hidden.shape[:-1], self.rule.streams, -1)

    def forward(
        self, streams: Tensor, branch: Tensor | None = None, gates: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The new streams, the next branch's input, and the gates of the next write. Without a branch it only reads."""
        write = [tensor for tensor in (branch, gates) if tensor is not None]
        self._check(streams, write)
        mixer, rule = self.mixer_parameters, self.rule
        path = _choose(self.kernels, streams.device, streams.dtype, self._rule_text)
        if torch.compiler.is_compiling() and not _is_exporting():
            if rule.static:
                mixer = [self.bias.new_empty(0, rule.streams * self.width), self.bias, self.bias.new_empty(0)]
            # Without ".default": the passes look for that overload, and so leave these calls as they are.
            blends = (False,) if write else ()
            dtypes = streams.dtype, tuple(part.dtype for part in mixer), write[0].dtype if write else None
            settings = self._rule_text, _checked(path, self._rule_text, self.width, streams.device, *dtypes, blends)
            if not write:
                hidden, following, _ = torch.ops.mhc.read(streams, *mixer, *settings, digest=_digest())
                return streams, hidden, following
            return torch.ops.mhc.write_read(streams, *write, *mixer, [], *settings, digest=_digest())[:3]
        plain = not _is_exporting() and not modes.is_transformed()
        path = path if plain and all(map(tensors.is_concrete, (streams, *write, *mixer))) else "definition"
        path = "constants" if path == "definition" and rule.static and not self.training else path
        if branch is None or gates is None:
            return streams, *eager_ops.read(streams, mixer, rule, path)[:2]
        return eager_ops.write_read(streams, branch, gates, mixer, (), rule, path)[:3]

    def _check(self, streams: Tensor, write: list[Tensor]) -> None:
        """The kernels trust every shape and device."""
        n, tokens = self.rule.streams, streams.shape[:-2]
        if streams.shape[-2:] != (n, self.width) or not streams.is_floating_point():
            raise MHCError(
                f"The streams must be floating-point, of shape [..., {n}, {self.width}], not {streams.dtype} of shape "
                f"{list(streams.shape)}. widen(hidden) makes the first ones."
            )
        if len(write) == 1:
            raise MHCError("A write needs both the branch's output and the gates that came with the branch's input.")
        shapes = [(*tokens, self.width), (*tokens, self.rule.gates)] if write else []
        parts = _parts(self._rule_text, self.width)
        shapes += [shape for _, shape in parts]
        names = [*("branch", "gates")[: len(write)], *(name for name, _ in parts)]
        for name, tensor, shape in zip(names, [*write, *self.mixer_parameters], shapes, strict=True):
            if [*tensor.shape] != [*shape] or tensor.device != streams.device:
                raise MHCError(
                    f"With these streams, {name} must have shape {list(shape)} on {streams.device}, "
                    f"not {list(tensor.shape)} on {tensor.device}."
                )

    def extra_repr(self) -> str:
        return f"{self.width}, {self.place}, {self.rule._replace(key='').text}".removesuffix(", default")

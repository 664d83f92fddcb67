"""Every CUDA kernel of ATen, as its CPU kernel on the same memory."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch.utils._pytree import tree_leaves, tree_map_only

from simulator.device import hide_from_dynamo, note, on_host, state, submit, unseen

# These launch nothing, and stay as they are.
_NATIVE = {
    *("empty", "empty_strided", "resize_", "set_", "view", "as_strided", "unfold", "_reshape_alias", "view_as_real"),
    *("view_as_complex", "record_stream", "_local_scalar_dense", "is_set_to", "_efficientzerotensor", "is_pinned"),
    *("_fused_sdp_choice", "_pin_memory", "_cudnn_init_dropout_state"),
}
_WAITS = ("nonzero", "equal", "masked_select", "_unique2", "unique_consecutive", "bincount")
_library = torch.library.Library("aten", "IMPL")


def _tensors(tree: Any) -> list[Tensor]:
    return [item for item in tree_leaves(tree) if isinstance(item, Tensor)]


def _copy(target: Tensor, source: Any, non_blocking: bool = False) -> Tensor:
    with unseen():
        source = source if isinstance(source, Tensor) else torch.tensor(source)
        if target.is_cuda != source.is_cuda and target.numel():
            state.to_host_bytes += source.is_cuda * target.nbytes
            if not non_blocking:
                torch.cuda.current_stream((target if target.is_cuda else source).device).synchronize()
        note("copy_", [("target", target), ("source", source)])
        submit(functools.partial(on_host(target).copy_, on_host(source)))
    return target


def _device(op: Any, named: dict[str, Any]) -> torch.device:
    """Where the op runs, after the checks and the waits of a GPU."""
    name, tensors = op.overloadpacket.__name__, _tensors(named)
    indices = _tensors(named.get("indices")) if "index" in name else []
    devices = {item.device for item in tensors if (item.is_cuda or item.ndim) and all(item is not i for i in indices)}
    if len(devices) > 1:
        raise RuntimeError(f"Expected all tensors to be on the same device, but {op} got {sorted(map(str, devices))}")
    device = next((item.device for item in tensors if item.is_cuda), None) or torch.device(named["device"])
    if name in _WAITS or any(item.dtype is torch.bool for item in indices):
        torch.cuda.current_stream(device).synchronize()
    return device


def _seed(op: Any, generator: torch.Generator | None, device: torch.device) -> int | None:
    """A random op advances the device's generator, and takes the CPU's seed from it."""
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return None
    if state.capturing:
        return state.capturing
    generator = generator or torch.cuda.default_generators[device.index or 0]
    generator.set_offset(generator.get_offset() + 4)
    return hash((generator.initial_seed(), generator.get_offset()))


def _compute(op: Any, seed: int | None, outs: Sequence[str], args: Any, kwargs: dict[str, Any]) -> Any:
    """Results for ``out`` arguments come in tensors of their own."""
    kwargs = kwargs | {key: tree_map_only(Tensor, lambda item: item.new_empty(0), kwargs[key]) for key in outs}
    name = op.overloadpacket.__name__
    if name in ("_softmax", "_log_softmax") and args[2]:  # half_to_float is CUDA's alone
        args = (args[0].float(), args[1], False)
    if name in ("_softmax_backward_data", "_log_softmax_backward_data"):
        return op(*args[:3], args[0].dtype).to(args[3])
    if name.startswith("native_layer_norm") and (dtype := args[0].dtype).itemsize == 2:  # its statistics are float32
        results = op(*tree_map_only(Tensor, Tensor.float, args))
        narrowed = len(results) if name.endswith("backward") else 1
        return *tree_map_only(Tensor, lambda item: item.to(dtype), results[:narrowed]), *results[narrowed:]
    if name == "_fused_rms_norm_backward":  # the CPU has none
        return decomposition_table[op](*args)
    if any(
        str(item.type) == "Tensor" and not torch.is_tensor(given)
        for item, given in zip(op._schema.arguments, args, strict=False)
    ):
        op = op.overloadpacket  # the dispatcher has unwrapped a number, which another overload takes
    with torch.random.fork_rng([], enabled=seed is not None):
        if seed is not None:
            torch.default_generator.manual_seed(seed)
        return op(*args, **kwargs)


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    name, schema = op.overloadpacket.__name__, op._schema
    named = {**dict(zip((item.name for item in schema.arguments), args, strict=False)), **kwargs}
    written = [named.get(item.name) for item in schema.arguments if item.alias_info and item.alias_info.is_write]
    outs = [item.name for item in schema.arguments if item.is_out]
    with unseen():
        device = _device(op, named)
        args, kwargs = tree_map_only(Tensor, on_host, (args, kwargs))
        kwargs |= {key: value for key, value in (("device", "cpu"), ("generator", None)) if key in kwargs}
        compute = functools.partial(_compute, op, _seed(op, named.get("generator"), device), outs)
        if not state.execute and name not in _WAITS:
            shapes = tree_map_only(Tensor, lambda item: item.to("meta"), (args, kwargs))
            first = compute(shapes[0], shapes[1] | ({"device": "meta"} if "device" in kwargs else {}))
        else:  # a capture must change nothing
            first = compute(
                *(tree_map_only(Tensor, torch.clone, (args, kwargs)) if state.capturing else (args, kwargs))
            )

        if outs:
            result = named[outs[0]] if len(outs) == 1 else tuple(named[key] for key in outs)
            targets = _tensors(result)
            for target, value in zip(targets, _tensors(first), strict=False):
                if target.shape != value.shape:
                    target.resize_(value.shape)
        elif written and all(item.alias_info for item in schema.returns):
            result, targets = written[0] if len(schema.returns) == 1 else None, []
        else:
            empty = functools.partial(torch.empty_strided, device=device)
            result = tree_map_only(Tensor, lambda item: empty(item.shape, item.stride(), dtype=item.dtype), first)
            targets = _tensors(result)
        inputs = [item for item in _tensors(named) if all(item is not target for target in targets)]
        note(name, [*(("in", item) for item in inputs), *(("out", item) for item in targets)])
        aliases, captured = list(map(on_host, targets)), state.capturing

        def store() -> None:
            for alias, value in zip(aliases, _tensors(compute(args, kwargs) if captured else first), strict=False):
                alias.copy_(value)

        submit(store)
        return result if schema.returns else None


def _kernel(packet: str, overload: str) -> Any:
    op, keys = getattr(getattr(torch.ops.aten, packet), overload or "default"), torch._C.DispatchKey
    if packet.startswith("_foreach"):  # these two have composite kernels
        return functools.partial(op._op_dk, keys.CompositeExplicitAutograd)
    if packet == "_fused_rms_norm":
        return functools.partial(op._op_dk, keys.CompositeImplicitAutograd)
    return functools.partial(_run, op)


def install() -> None:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of each kernel that is replaced
        for qualified in torch._C._dispatch_get_registrations_for_dispatch_key("CUDA"):
            space, _, name = qualified.partition("::")
            packet, _, overload = name.partition(".")
            if space == "aten" and packet not in (*_NATIVE, "copy_"):
                _library.impl(name, _kernel(packet, overload), "CUDA")
        _library.impl("copy_", _copy, "CUDA")
    hide_from_dynamo(_run)
    hide_from_dynamo(_copy)
    torch.backends.cudnn.enabled = False
    for kind in ("flash", "mem_efficient", "cudnn"):
        getattr(torch.backends.cuda, f"enable_{kind}_sdp")(False)

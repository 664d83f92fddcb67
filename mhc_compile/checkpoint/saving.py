"""Writing a model, or its mixers alone, to one safetensors file."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor, nn

from mhc_compile.compat import modules, tensors
from mhc_compile.errors import MHCError
from mhc_compile.model import mixers
from mhc_compile.model.plan import Plan, plan_of

BASE_KEY = "mhc_base"  # metadata: what mixers saved alone need of the model that they go into


def require_module(model: object, verb: str) -> nn.Module:
    model = modules.unwrap(model)
    if not isinstance(model, nn.Module):
        raise MHCError(f"{verb} takes an nn.Module, not {type(model).__name__}. Pass the module that owns the mixers.")
    return modules.unwrap(model.module) if isinstance(model, nn.parallel.DistributedDataParallel) else model


def describe_base(model: nn.Module, plans: Mapping[nn.Module, Plan]) -> dict[str, dict[str, list[int]]]:
    """For each module that has mixers or is of a class that holds sites, the shapes of its float parameters."""
    classes = {type(owner) for owner, plan in plans.items() if plan.holds_adds}
    return {
        modules.plain_path(path): {
            modules.plain_path(name): list(parameter.shape)
            for name, parameter in module.named_parameters()
            if parameter.is_floating_point() and not mixers.is_key(name)
        }
        for path, module in model.named_modules()
        if type(module) in classes or (module in plans and plans[module].slots)
    }


def save(model: nn.Module, path: str | os.PathLike[str], mixers_only: bool = False) -> None:
    """Write the state dict, or only the plan and the mixers. An earlier file is replaced only on success."""
    model = require_module(model, "save")
    owners = {module: plan for module in model.modules() if (plan := plan_of(module)) is not None and plan.slots}
    if mixers_only and not owners:
        raise MHCError("The model has no mixers to save. Call it compiled, or mhc_compile.prepare it, first.")
    state, storages = {}, set()
    for key, value in model.state_dict().items():
        if mixers_only and not mixers.is_key(key):
            continue
        if not isinstance(value, Tensor) or value.is_meta or tensors.placement(value) is not None:
            raise MHCError(
                f"{key} is not a whole tensor with data, so safetensors cannot hold it. Use torch.save, or "
                "torch.distributed.checkpoint for a sharded model."
            )
        shared = tensors.storage_id(value) in storages  # safetensors refuses tied weights
        storages.add(tensors.storage_id(value))
        state[modules.plain_path(key)] = (value.clone() if shared else value).contiguous()
    metadata = {"format": "pt"}
    if mixers_only:
        metadata[BASE_KEY] = json.dumps(describe_base(model, owners))
    try:
        _write(state, metadata, Path(os.path.realpath(Path(path).expanduser())))
    except (OSError, SafetensorError) as error:
        raise MHCError(f"The checkpoint cannot be written to {path}: {error}. Give a writable file's path.") from error


def _write(state: dict[str, Tensor], metadata: dict[str, str], target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft, usual = Path(folder, "draft"), Path(folder, "usual")
        save_file(state, draft, metadata)  # for its owner alone
        usual.touch()
        shutil.copymode(target if target.is_file() else usual, draft)
        draft.replace(target)

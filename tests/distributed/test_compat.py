"""The private torch APIs behind ``mhc_compile.compat.distributed`` still mean what it takes them to."""

import subprocess
import sys

import torch
from torch import nn
from torch.distributed._composable.replicate import replicate
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from mhc_compile.compat import distributed as compat
from tests.distributed.common import mesh


def sees_wrappers():
    model = nn.Sequential(nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2)))
    assert (compat.fsdp_parameters(model), compat.holds_dtensors(model)) == (set(), False)
    inner = model[1][0]
    replicate(model[0])
    fully_shard(model[1], mesh=mesh(), ignored_params={inner.bias})
    assert compat.fsdp_parameters(model) == {(inner, "weight")}
    assert [compat.is_fsdp_unit(module) for module in (model, model[1], inner)] == [False, True, False]
    assert [compat.is_replicated(module) for module in (model, *model)] == [False, True, False]
    assert [compat.is_dtensor(value) for value in (inner.weight, inner.bias, None)] == [True, False, False]
    assert compat.holds_dtensors(model)
    flat = nn.Sequential(FullyShardedDataParallel(nn.Linear(2, 2), device_id=torch.device("cpu")))
    assert (compat.has_fsdp1(flat), compat.has_fsdp1(model)) == (True, False)


def test_fsdp_replicate_and_dtensor(on_two_ranks):
    on_two_ranks(sees_wrappers)


def test_the_package_imports_no_engine():
    """So it also imports where torch was built without them."""
    script = (
        "import sys, torch._dynamo, torch._inductor; known = set(sys.modules); import mhc_compile;"
        "print([name for name in set(sys.modules) - known if name.startswith('torch.distributed')])"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"

"""Lightning's ``ModelParallelStrategy``, which loads one file by walking the model's own parameters."""

from typing import Any

from mhc_compile.checkpoint import parts, restoring
from mhc_compile.compat.distributed import holds_dtensors
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Call
from mhc_compile.model import mixers


def load_module_state(call: Call, state_dict: Any, module: Any) -> Any:
    if not holds_dtensors(module) or not (parts.entries(state_dict) or mixers.has_mixers(module)):
        return call()
    found = restoring.checked(module, parts.within(module, state_dict))
    if found and not mixers.has_mixers(module):
        raise MHCError(
            "The checkpoint has mHC mixers, and the model was sharded without any. Call mhc_compile.prepare(model, "
            "args) before you shard it, as in configure_model."
        )
    return restoring.restore(module, found, call)

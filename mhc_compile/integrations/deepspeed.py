"""DeepSpeed. Its ZeRO stages 1 and 2 treat mixers as any other parameter."""

from typing import Any

from mhc_compile.checkpoint import parts
from mhc_compile.errors import MHCError
from mhc_compile.integrations.patching import Call
from mhc_compile.model import mixers


def build_engine(call: Call, self: Any, model: Any, config_class: Any) -> None:
    """``zero_to_fp32`` keeps only the entries that a checkpoint lists as parameters or buffers, so plans are listed."""
    if not mixers.has_mixers(model):
        return call()
    if config_class is not None and config_class.zero_optimization_stage == 3:
        raise MHCError(
            "DeepSpeed's ZeRO-3 cannot run mHC mixers, which are also used outside their module's forward. "
            "Use FSDP2, which shards the weights too, or ZeRO-1 or ZeRO-2."
        )
    call()
    buffers = self._get_buffer_names
    self._get_buffer_names = lambda: [*buffers(), *filter(parts.is_plan_entry, self.module.state_dict())]

"""FlexAttention's check of its device, which has no switch."""

import contextlib
import sys
from typing import Any
from unittest import mock


def allowed_on_meta() -> contextlib.AbstractContextManager[Any]:
    """Inside, it takes tensors without memory. Its unfused form, which runs outside a compiled call, needs none."""
    flex: Any = sys.modules.get("torch.nn.attention.flex_attention")
    if flex is None:
        return contextlib.nullcontext()
    validate = flex._validate_device
    return mock.patch.object(flex, "_validate_device", lambda query, *rest: query.is_meta or validate(query, *rest))

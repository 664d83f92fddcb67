"""What ``torch.export`` hides while it traces."""

import torch
from torch import Tensor


def original(example: Tensor) -> Tensor | None:
    """The model's own parameter that a fake tensor stands for. None outside an export, or if it has no values."""
    mode = getattr(example, "fake_mode", None)
    if mode is None or not torch.compiler.is_exporting():
        return None
    converter = mode.fake_tensor_converter.meta_converter
    known = converter.describer.lookup_tensor.items()
    found = (tensor for tensor, key in known if converter.tensor_memo.get(key) is example)
    return next((tensor for tensor in found if not tensor.is_meta), None)

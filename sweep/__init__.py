"""Checks mHC on every architecture of transformers and on each family of timm, at toy size: ``python -m sweep``.

To debug one model:

    from sweep.models import build

    model, inputs = build("llava")  # or "timm/convnext"
    model(**inputs)
"""

import os

os.environ["HF_HUB_OFFLINE"] = "1"  # read when the libraries are imported

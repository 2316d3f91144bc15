"""A PyTorch model as an ONNX file."""

from __future__ import annotations

import io
import warnings
from functools import lru_cache, partial
from importlib.util import find_spec
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor, nn


@lru_cache(maxsize=1)
def exported(model: nn.Module, x: Tensor) -> bytes:
    """Uses PyTorch's default exporter, or its older one where the package that the default needs is missing."""
    import torch

    export = partial(torch.onnx.export, model, (x,), input_names=["x"], verbose=False)
    with warnings.catch_warnings(action="ignore"):
        if find_spec("onnxscript"):
            program = export(dynamo=True)
            assert program is not None
            return bytes(program.model_proto.SerializeToString())
        file = io.BytesIO()
        export(file, dynamo=False)  # type: ignore[arg-type]
        return file.getvalue()

"""Give a function the form that PyTorch's exporters take."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn


def as_module(forward: Callable[..., Any], weights: nn.Module | None) -> nn.Module:
    """A module that calls `forward`, whose parameters are those of `weights`."""

    class Model(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = weights

        def forward(self, *tensors: Tensor) -> Any:
            return forward(*tensors)

    return Model().eval()

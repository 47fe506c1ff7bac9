"""Writes reference.safetensors: the inputs of each case, and what PyTorch or NumPy makes of them.

After adding a case, run `python -m reference` in tests/builder, with torch and safetensors.
"""

from safetensors.torch import save_file

from .case import ARRAYS
from .layers import attention, control, images, norms, recurrent, training
from .tensors import binary, movement, products, reductions, sources, unary

for group in [
    sources,
    unary,
    binary,
    reductions,
    movement,
    products,
    images,
    norms,
    attention,
    recurrent,
    control,
    training,
]:
    group()
save_file(ARRAYS, "reference.safetensors")

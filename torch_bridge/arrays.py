"""Between NumPy and torch, bit for bit and without a copy."""

import ml_dtypes
import numpy as np
import torch

# Types that both libraries have, but that neither hands to the other.
_NARROW = {
    getattr(torch, name): np.dtype(getattr(ml_dtypes, name))
    for name in dir(ml_dtypes)
    if "float" in name and isinstance(getattr(torch, name, None), torch.dtype)
}
_SAME_WIDTH = {1: torch.uint8, 2: torch.int16}


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return _NARROW[dtype] if dtype in _NARROW else np.dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: np.dtype) -> torch.dtype:
    found = getattr(torch, dtype.name, None)
    # torch names integers of under 8 bits, but neither it nor DLPack can hold their values.
    if not isinstance(found, torch.dtype) or (dtype.kind == "V" and found not in _NARROW):
        raise ValueError(f"torch has no type {dtype}. Convert the array with astype.")
    return found


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    if tensor.is_meta:
        raise ValueError("a tensor on the meta device has no values. Load its weights first.")
    if tensor.dtype not in _NARROW:
        try:
            return tensor.numpy(force=True)
        except TypeError as error:  # It is sparse, or of a type that NumPy lacks.
            raise ValueError(f"a tensor of {tensor.dtype} cannot leave torch: {error}") from None
    bits = tensor.detach().view(_SAME_WIDTH[tensor.itemsize])
    return bits.numpy(force=True).view(_NARROW[tensor.dtype])


def from_numpy(array: np.ndarray) -> torch.Tensor:
    """Shares the array's memory, unless it is read-only or runs backwards."""
    dtype = torch_dtype(array.dtype)
    if not array.flags.writeable or min(array.strides, default=0) < 0:
        array = array.copy()
    if dtype in _NARROW:
        array = array.view(numpy_dtype(_SAME_WIDTH[dtype.itemsize]))
    return torch.from_numpy(array).view(dtype)

"""How torch's dtypes and NumPy's correspond. Both use the same names."""

from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import torch

INTEGER_OF_WIDTH = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# The dtypes that NumPy has only through ml_dtypes, which its DLPack and torch.from_numpy may refuse.
EXTENSION_DTYPES = frozenset(
    dtype for name in ml_dtypes.__all__ if isinstance(dtype := vars(torch).get(name), torch.dtype)
)


@cache
def numpy_dtype(dtype: torch.dtype) -> np.dtype[Any]:
    name = str(dtype).removeprefix("torch.")
    try:
        return np.dtype(getattr(ml_dtypes, name, name))
    except TypeError:
        raise TypeError(f"NumPy has no dtype for {dtype}. Convert the tensor, or view it as integers.") from None


@cache
def torch_dtype(dtype: np.dtype[Any]) -> torch.dtype:
    found = vars(torch).get(dtype.name)
    if not isinstance(found, torch.dtype):
        raise TypeError(f"torch has no dtype for {dtype}. Convert the array with astype first.")
    return found

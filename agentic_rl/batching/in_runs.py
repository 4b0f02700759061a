"""Run-length encoding for arrays that pass between the driver and the ranks."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

_LEAST_MEAN_RUN = 8


@dataclass(frozen=True)
class InRuns:
    """Unpickles as a writable copy of the array. Most columns have one value for a whole turn."""

    array: NDArray[Any]
    stride: int = 0  # from one value of a run to the next; 1 suits positions

    def __reduce__(self) -> tuple[Any, ...]:
        array = self.array
        if array.ndim == 1 and len(array) and array.dtype.kind in "iuf":
            bits = array.view(f"i{array.itemsize}")  # so that NaNs are equal, and 0 is not -0
            begins = np.empty(len(array), bool)
            begins[0] = True
            np.not_equal(
                bits[1:], bits[:-1] + self.stride if self.stride else bits[:-1], begins[1:]
            )
            if np.count_nonzero(begins) * _LEAST_MEAN_RUN <= len(array):
                starts = begins.nonzero()[0]
                runs = starts.tobytes(), array[starts].tobytes()
                return _expanded, (*runs, array.dtype.str, len(array), self.stride)
        return np.copy, (array,)  # what Ray delivers is read-only, and pins its message


def _expanded(starts: bytes, firsts: bytes, dtype: str, length: int, stride: int) -> NDArray[Any]:
    places = np.frombuffer(starts, np.int64)
    lengths = np.diff(places, append=length)
    values = np.frombuffer(firsts, dtype).repeat(lengths)
    if stride:
        values += stride * (np.arange(length) - places.repeat(lengths))
    return values

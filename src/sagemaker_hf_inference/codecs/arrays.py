"""NPY, and never with pickles in it: reading one runs code."""

import io
import math
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from sagemaker_hf_inference.core.errors import InferenceError


def read_npy(data: bytes) -> NDArray[Any]:
    file = io.BytesIO(data)
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, _, dtype = read_header(file)
        if dtype.hasobject:
            raise ValueError("it holds pickled objects")
        # NumPy would first ask for all the memory that the header claims.
        if math.prod(max(size, 1) for size in shape) * max(dtype.itemsize, 1) > len(data):
            raise ValueError("it is shorter than its header says")
        file.seek(0)
        return np.load(file, allow_pickle=False)
    except (ValueError, TypeError, LookupError, SyntaxError, TokenError, EOFError, RecursionError) as error:
        reason = str(error).partition(":")[0].partition(";")[0]
        raise InferenceError(f"The NPY body cannot be read: {reason}. Send numbers or texts by numpy.save.") from None


def write_npy(prediction: Any) -> bytes:
    if isinstance(prediction, dict) and len(prediction) == 1:  # such as {"embeddings": ...}
        (prediction,) = prediction.values()
    buffer = io.BytesIO()
    try:
        array = np.asarray(prediction.detach().cpu() if hasattr(prediction, "detach") else prediction)
        np.save(buffer, array, allow_pickle=False)
    except ValueError:
        raise InferenceError("This answer is no array of numbers or texts. Accept application/json.", 406) from None
    return buffer.getvalue()

"""Tensors of the Open Inference Protocol, in JSON or in the binary extension. All our inputs are texts."""

import math
import struct
from dataclasses import dataclass
from typing import Any

from sagemaker_hf_inference.core.errors import InferenceError
from sagemaker_hf_inference.core.limits import Budget, Limit
from sagemaker_hf_inference.core.settings import Settings

_LENGTH = struct.Struct("<I")
_MAX_AXES = 4


@dataclass
class Tensor:
    shape: list[int]
    values: list[Any]  # in row-major order
    datatype: str = "BYTES"

    def rows(self) -> list[list[Any]]:
        width = math.prod(self.shape[1:])
        return [self.values[start : start + width] for start in range(0, len(self.values), width)]

    def to_bytes(self) -> bytes:
        if self.datatype == "FP32":
            return struct.pack(f"<{len(self.values)}f", *self.values)
        encoded = (text.encode(errors="backslashreplace") for text in self.values)
        return b"".join(_LENGTH.pack(len(data)) + data for data in encoded)


def read_tensors(descriptions: Any, binary: bytes, settings: Settings) -> dict[str, Tensor]:
    """A call's tensors by name. `binary` is what follows the JSON in the body."""
    if not isinstance(descriptions, list) or not all(isinstance(one, dict) for one in descriptions):
        raise InferenceError('"inputs" must be a list of tensors, each with a name, shape, datatype and data.')
    tensors = {}
    offset = 0
    budget = Budget(settings)
    for description in descriptions:
        name, shape = str(description.get("name"))[:50], description.get("shape")
        if description.get("datatype") != "BYTES" or name in tensors:
            raise InferenceError(f"The input {name} must be given once, with the datatype BYTES.")
        if not isinstance(shape, list) or not 0 < len(shape) <= _MAX_AXES or not all(_is_size(n, 1) for n in shape):
            raise InferenceError(f"The shape of {name} must be a list of sizes from 1 up, such as [2].")
        count = math.prod(shape)
        size = parameters_of(description).get("binary_data_size")
        if size is None:
            values = _flat(description.get("data"), name)
        elif _is_size(size, 0) and offset + size <= len(binary):
            values = _texts(binary[offset : offset + size], name, min(count, settings.max_inputs))
            offset += size
        else:
            raise InferenceError(
                f"The binary_data_size of {name} must be a number up to the {len(binary) - offset} bytes left."
            )
        budget.spend(Limit.INPUTS, len(values))
        if len(values) != count:
            found = len(values) if len(values) < count else "more"
            raise InferenceError(f"The shape {shape} of {name} needs {count} elements, and it has {found}.")
        tensors[name] = Tensor(shape, values)
    if offset != len(binary):
        raise InferenceError(f"{len(binary) - offset} bytes after the JSON belong to no input. Check binary_data_size.")
    return tensors


def parameters_of(holder: dict[str, Any]) -> dict[str, Any]:
    parameters = holder.get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InferenceError('"parameters" must be an object.')
    return parameters


def _is_size(value: Any, lowest: int) -> bool:
    return type(value) is int and lowest <= value < 2**40


def _flat(data: Any, name: str) -> list[str]:
    """The texts of a tensor in JSON, from lists nested to any depth."""
    texts: list[str] = []
    pending: list[Any] = [data if isinstance(data, list) else None]
    while pending:
        if isinstance(item := pending.pop(), list):
            pending += reversed(item)
        elif isinstance(item, str):
            texts.append(item)
        else:
            raise InferenceError(f'The "data" of {name} must be a list of texts.')
    return texts


def _texts(data: bytes, name: str, count: int) -> list[str]:
    """The elements of a binary tensor. Reading stops at one more than `count`."""
    texts: list[str] = []
    offset = 0
    try:
        while offset < len(data):
            if len(texts) > count:
                return texts
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(data, offset)[0]
            texts.append(data[start:offset].decode())
    except (struct.error, UnicodeDecodeError):
        offset = -1
    if offset != len(data):
        raise InferenceError(
            f"Each element of {name} must be a little-endian 4-byte length, then that many bytes of UTF-8."
        )
    return texts

"""safetensors files, a part of a tensor at a time. A span is a slice of a tensor's elements, counted row by row."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

import torch
from safetensors import safe_open
from torch import Tensor

from onepan.internals import SAFETENSORS_DTYPES

_DTYPES: dict[str, Any] = SAFETENSORS_DTYPES | {"F8_E8M0": torch.float8_e8m0fnu}
_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def like(shape: torch.Size | list[int], dtype: torch.dtype) -> Tensor:
    """Make a tensor on the meta device, which has a shape and a dtype but no memory."""
    return torch.empty(shape, dtype=dtype, device="meta")


def contents(path: Path) -> dict[str, Tensor]:
    """Return the file's tensors on the meta device."""
    with safe_open(path, "pt") as file:
        slices = {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
        if unknown := {one.get_dtype() for one in slices.values()} - _DTYPES.keys():
            raise ValueError(f"{path.name} holds numbers in {min(unknown)}, which onepan cannot read")
        return {key: like(one.get_shape(), _DTYPES[one.get_dtype()]) for key, one in slices.items()}


def read(path: Path, key: str, span: slice) -> Tensor:
    """Read a span of a stored tensor, loading only the rows that it touches."""
    with safe_open(path, "pt") as file:
        stored = file.get_slice(key)
        shape = stored.get_shape()
        start, stop, _ = span.indices(math.prod(shape))
        if not shape or start >= stop:
            return file.get_tensor(key).flatten()[span].clone()
        row = math.prod(shape[1:])
        rows = stored[start // row : -(-stop // row)]
        return rows.flatten()[start % row :][: stop - start].clone()


class Writer:
    """A file writer for tensors like these, which takes values in any order. safetensors' own needs all at once."""

    def __init__(self, stream: BinaryIO, tensors: Mapping[str, Tensor]) -> None:
        header: dict[str, object] = {"__metadata__": {"format": "pt"}}
        self._stream, self._offsets, end = stream, {}, 0
        for key, tensor in sorted(tensors.items(), key=lambda item: -item[1].itemsize):  # so that each is aligned
            self._offsets[key], end = end, end + tensor.nbytes
            place = [self._offsets[key], end]
            header[key] = {"dtype": _NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": place}
        text = json.dumps(header).encode()
        text += b" " * (-len(text) % 8)
        stream.write(len(text).to_bytes(8, "little") + text)
        self._data = 8 + len(text)

    def write(self, key: str, values: Tensor, start: int = 0) -> None:
        """Write the tensor's elements from `start` on."""
        self._stream.seek(self._data + self._offsets[key] + start * values.itemsize)
        self._stream.write(values.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

"""cloudpickle, with large buffers left where they are."""

from __future__ import annotations

import pickle
import sys
from typing import Any

import cloudpickle

_LARGE_TENSOR = 64 << 10  # smaller ones keep torch's own pickling, under which views share their storage


def dump(value: object, buffers: list[memoryview]) -> list[Any]:
    """Return the pickle in pieces, and append its out-of-band buffers."""
    chunks = _Chunks()
    _Pickler(chunks, 5, buffer_callback=lambda buffer: buffers.append(buffer.raw())).dump(value)
    return chunks


class _Chunks(list[Any]):
    """A file that keeps what is written. pickle hands it a large bytes object as it is, so that is not copied."""

    write = list.append


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and type(obj) is getattr(torch, "Tensor", None) and _is_large_and_plain(torch, obj):
            raw = obj.contiguous().view(-1).view(torch.uint8).numpy()
            return _rebuild_tensor, (pickle.PickleBuffer(raw), obj.dtype, tuple(obj.shape))
        return super().reducer_override(obj)


def _is_large_and_plain(torch: Any, tensor: Any) -> bool:
    return (
        "numpy" in sys.modules
        and tensor.device.type == "cpu"
        and tensor.layout is torch.strided
        and not (tensor.requires_grad or tensor.is_quantized or tensor.is_nested or tensor.__dict__)
        and not (tensor.is_conj() or tensor.is_neg())
        and tensor.numel() * tensor.element_size() >= _LARGE_TENSOR
    )


def _rebuild_tensor(buffer: memoryview, dtype: Any, shape: tuple[int, ...]) -> Any:
    return sys.modules["torch"].frombuffer(buffer, dtype=dtype).view(shape)  # unpickling dtype has imported it

"""cloudpickle, changed so that tensors cost only their own size, classes keep their attributes, and code its file."""

from __future__ import annotations

import pickle
import sys
from types import CodeType, FunctionType
from typing import Any

import cloudpickle

from muster._pool import classes, main_module

_LARGE_TENSOR = 64 << 10  # a smaller storage is pickled as torch does it


def dump(value: object, buffers: list[memoryview], to_worker: bool) -> list[Any]:
    """Return the pickle in pieces, and append its out-of-band buffers."""
    chunks = _Chunks()
    pickler = _TaskPickler if to_worker else _ResultPickler
    pickler(chunks, 5, buffer_callback=lambda buffer: buffers.append(buffer.raw())).dump(value)
    return chunks


class _Chunks(list[Any]):
    """A file that keeps what is written. pickle hands it a large bytes object as it is, so that is not copied."""

    write = list.append


class _TensorPickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if _is_tensor(obj):
            return _reduce_tensor(sys.modules["torch"], obj)
        if type(obj) is CodeType:  # cloudpickle 3.1.3 drops the file's name, which pdb and tracebacks need
            make, args = self.dispatch_table[CodeType](obj)
            return make, tuple(obj.co_filename if type(a) is str and a == "<dynamic-code>" else a for a in args)
        return super().reducer_override(obj)


class _ResultPickler(_TensorPickler):
    def reducer_override(self, obj: Any) -> Any:
        return classes.reduce(obj, super().reducer_override(obj))


class _TaskPickler(_TensorPickler):
    def reducer_override(self, obj: Any) -> Any:
        reduced = super().reducer_override(obj)
        if not classes.is_by_value(reduced):
            return reduced
        return main_module.reduce(obj, classes.reduce(obj, reduced, _fingerprint))


class _FingerprintPickler(_TensorPickler):
    def reducer_override(self, obj: Any) -> Any:
        if issubclass(type(obj), (type, FunctionType)):
            return id, (id(obj),)  # never loaded
        reduced = super().reducer_override(obj)
        if _is_tensor(obj) and reduced is not NotImplemented and reduced[0] is not _rebuild_tensor:
            return id, (obj.tolist(),)  # it was copied, and torch's pickle would have the copy's address
        return reduced


def _fingerprint(value: object) -> int:
    """A number that changes when the value does, also in place. It means nothing beside another process's."""
    if value is None or type(value) in (bool, int, float, str) or (type(value) in (list, tuple, dict) and not value):
        return hash(pickle.dumps(value))
    chunks = _Chunks()
    _FingerprintPickler(chunks, 5).dump(value)
    return hash(tuple(chunk if type(chunk) is bytes else memoryview(chunk).tobytes("A") for chunk in chunks))


def _is_tensor(obj: object) -> bool:
    return "torch" in sys.modules and issubclass(type(obj), getattr(sys.modules["torch"], "Tensor", ()))


def _reduce_tensor(torch: Any, tensor: Any) -> Any:
    if type(tensor) is torch.Tensor and _is_large_and_plain(torch, tensor):
        raw = tensor.contiguous().view(-1).view(torch.uint8).numpy()
        return _rebuild_tensor, (pickle.PickleBuffer(raw), tensor.dtype, tuple(tensor.shape))
    if _is_part_of_large_storage(torch, tensor):  # torch would pickle all of it
        copy = tensor.detach().clone()
        if type(copy) is type(tensor):  # a Parameter's is not, but it pickles a plain tensor, which comes here too
            vars(copy).update(vars(tensor))
            return copy.requires_grad_(tensor.requires_grad).__reduce_ex__(5)
    return NotImplemented


def _is_part_of_large_storage(torch: Any, tensor: Any) -> bool:
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__  # others wrap tensors, and have no storage
        and not isinstance(tensor, torch.nn.parameter.UninitializedTensorMixin)
        and tensor.layout is torch.strided
        and not (tensor.is_nested or tensor.is_meta)
        and torch._C._has_storage(tensor)
        and tensor.untyped_storage().nbytes() > max(_LARGE_TENSOR, tensor.numel() * tensor.element_size())
    )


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

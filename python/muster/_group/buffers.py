"""Where a collective's argument lies and what its elements are. Whatever could be misread is refused."""

from __future__ import annotations

import functools
import re
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

# Both in the order of Go's package reduce.
_TYPES = "uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 bfloat16 float32 float64".split()
_OPS = ("sum", "product", "min", "max", "average")

# Types that travel as another, and the reductions that are right for them all the same.
_CARRIED = {
    "bool": ("uint8", ("min", "max")),
    "complex32": ("float16", ("sum", "average")),
    "complex64": ("float32", ("sum", "average")),
    "complex128": ("float64", ("sum", "average")),
}

Region = memoryview | tuple[int, int]  # or another buffer; or an address and a size


class Element:
    """A type of element. One that the library does not know travels as bytes, and cannot be reduced."""

    __slots__ = ("code", "name", "ops", "parts")

    def __init__(self, name: str, size: int) -> None:
        carrier, ops = (name, _OPS) if name in _TYPES else _CARRIED.get(name, ("uint8", ()))
        self.name = name
        self.code = _TYPES.index(carrier)
        self.parts = size * 8 // int(carrier.lstrip("bfloatuin"))  # how many of the carrier make one
        self.ops = {op: _OPS.index(op) for op in ops}

    def op(self, name: str) -> int:
        try:
            return self.ops[name]
        except KeyError:
            if name in _OPS:
                raise TypeError(f"there is no {name} of elements of type {self.name}") from None
            raise ValueError(f"op must be one of {', '.join(_OPS)}, not {name!r}") from None


@functools.cache
def _of_format(format: str, size: int) -> Element:
    code = format.lstrip("@=<")
    if "O" in re.sub(":[^:]*:", "", code):  # outside the names of a record's fields
        raise TypeError("an array of Python objects holds pointers: use broadcast_object or gather_object")
    kinds = {"int": "b h i l q n", "uint": "B H I L Q N c", "float": "e f d", "complex": "Zf Zd"}
    names = [f"{kind}{size * 8}" for kind, codes in kinds.items() if code in codes.split()]
    return Element("bool" if code == "?" else names[0] if names else repr(format), size)


@functools.cache
def _of_dtype(dtype: Any) -> Element:
    return Element(str(dtype).removeprefix("torch."), dtype.itemsize)


_tensors: set[type] = set()
_arrays: dict[type, dict[object, Element]] = {}  # for numpy's arrays, the dtypes of numbers that have been seen


def inspect(data: Any, written: bool) -> tuple[Region, Element]:
    # A memoryview of an array takes a quarter of a small call, mostly to describe its dtype.
    if (dtypes := _arrays.get(type(data))) and (element := dtypes.get(data.dtype)) and data.flags.carray:
        return data, element
    if type(data) in _tensors:
        return _inspect_tensor(data)
    try:
        view = memoryview(data)
    except TypeError:
        if not isinstance(data, getattr(sys.modules.get("torch"), "Tensor", ())):
            raise TypeError(f"a collective takes a buffer or a CPU tensor, not {type(data).__name__}") from None
        _tensors.add(type(data))
        return _inspect_tensor(data)
    if not view.c_contiguous:
        raise ValueError("a collective's buffer must be contiguous, in C order: numpy.ascontiguousarray makes a copy")
    if written and view.readonly:
        raise ValueError("this collective writes to a buffer that is read-only")
    element = _of_format(view.format, view.itemsize)
    if element.ops and type(data) is getattr(sys.modules.get("numpy"), "ndarray", None):
        _arrays.setdefault(type(data), {})[data.dtype] = element
    return view, element


def _inspect_tensor(tensor: Any) -> tuple[Region, Element]:
    if not tensor.is_cpu:
        raise ValueError(f"a collective's tensor must be on the CPU, not on {tensor.device}")
    if tensor.layout is not sys.modules["torch"].strided or tensor.is_quantized:
        raise ValueError("a collective's tensor must be dense, and not quantized")
    if not tensor.is_contiguous() or tensor.is_conj() or tensor.is_neg():
        raise ValueError("a collective's tensor must be contiguous, and no conjugate or negative view")
    address, size = tensor.data_ptr(), tensor.nbytes
    if size and (not address or tensor.untyped_storage().nbytes() < size):
        raise ValueError(f"this {type(tensor).__name__} has no memory of its own for a collective to use")
    return (address, size), _of_dtype(tensor.dtype)


def inspect_pair(dst: Any, src: Any) -> tuple[Region, Region, Element]:
    (output, element), (input, theirs) = inspect(dst, True), inspect(src, False)
    if element.name != theirs.name:
        raise TypeError(f"dst has elements of type {element.name}, but src of type {theirs.name}")
    return output, input, element

"""Copies objects from one rank into those of another.

First goes an outline: a pickle of the objects, with a placeholder for each array and tensor. Then these go one by one,
from where they lie to where they belong. muster's links admit only the job's own ranks, so the pickle is theirs.
"""

from __future__ import annotations

import array
import copy
import pickle
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from muster import _job
from muster._errors import Error
from muster._group.group import Group
from muster._recovery.progress import StateLost


@dataclass
class _Stateful:
    state: Any


@dataclass
class _Buffer:
    typecode: str | None  # of an array.array; None for a bytearray
    length: int


@dataclass
class _Array:
    shape: tuple[int, ...]
    dtype: Any


@dataclass
class _Tensor:
    shape: tuple[int, ...]
    dtype: Any
    device: str  # its type only, since each rank has its own GPU


@dataclass
class _DTensor:
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    placements: tuple[Any, ...]
    mesh: object
    shard: list[int]
    local: _Tensor


def _is(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _is_stateful(value: object) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict") and not isinstance(value, type)


def _is_dtensor(value: object) -> bool:
    return _is(value, "torch.distributed.tensor", "DTensor")


def _local(dtensor: Any) -> Any:
    return dtensor.detach().to_local()


def _mesh_layout(mesh: Any) -> object:
    return tuple(mesh.shape), mesh.mesh_dim_names


def _shard(mesh: Any, placements: tuple[Any, ...]) -> list[int]:
    return [at for at, placement in zip(mesh.get_coordinate(), placements, strict=True) if not placement.is_replicate()]


def _placeholder(value: Any) -> _Buffer | _Array | _Tensor | _DTensor | None:
    if isinstance(value, bytearray | array.array):
        return _Buffer(getattr(value, "typecode", None), len(value))
    if _is(value, "numpy", "ndarray") and not value.dtype.hasobject and not _is(value, "numpy.ma", "MaskedArray"):
        return _Array(value.shape, value.dtype)
    if _is_dtensor(value):
        mesh, placements, local = value.device_mesh, value.placements, _placeholder(_local(value))
        assert isinstance(local, _Tensor)
        layout = tuple(value.shape), value.stride(), placements, _mesh_layout(mesh)
        return _DTensor(*layout, _shard(mesh, placements), local)
    if _is(value, "torch", "Tensor") and value.layout is sys.modules["torch"].strided and not value.is_quantized:
        return _Tensor(tuple(value.shape), value.dtype, value.device.type)
    return None


def check(value: Any) -> None:
    """Refuse at the first call what could not be filled after a death."""
    if not (_is_stateful(value) or isinstance(value, dict | list) or _placeholder(value)):
        raise TypeError(
            f"catch_up cannot fill an object of type {type(value).__name__} in place: "
            "put it in a dict, or give it state_dict and load_state_dict"
        )
    if _is(value, "numpy", "ndarray") and not value.flags.writeable:
        raise ValueError("catch_up cannot fill an array that is read-only")


def _outline(value: Any, leaves: list[Any]) -> Any:
    if type(value) in (int, float, str):
        return value
    if placeholder := _placeholder(value):
        leaves.append(value)
        return placeholder
    if _is_stateful(value):
        return _Stateful(_outline(value.state_dict(), leaves))
    if isinstance(value, dict):
        outline = {} if value is _job.state else copy.copy(value)  # of the same type; `state` is its own copy
        for key, item in value.items():
            outline[key] = _outline(item, leaves)
        return outline
    if isinstance(value, list | tuple):
        return _sequence_like(value, [_outline(item, leaves) for item in value])
    return value


def _sequence_like(model: Any, items: list[Any]) -> Any:
    return model._make(items) if hasattr(model, "_make") else type(model)(items)


def _bytes_of(contiguous: Any) -> Any:
    return contiguous.reshape(-1).view("uint8")


def send(objects: tuple[Any, ...], group: Group, to: int) -> None:
    leaves: list[Any] = []
    outline = pickle.dumps(_outline(objects, leaves), pickle.HIGHEST_PROTOCOL)
    group.send(array.array("q", [len(outline)]), to)
    group.send(outline, to)
    for leaf in leaves:
        if _is(leaf, "numpy", "ndarray"):
            leaf = _bytes_of(sys.modules["numpy"].ascontiguousarray(leaf))
        elif _is(leaf, "torch", "Tensor"):
            leaf = (_local(leaf) if _is_dtensor(leaf) else leaf.detach()).cpu().resolve_conj().contiguous()
        group.send(leaf, to)


def receive(objects: tuple[Any, ...], group: Group, source: int) -> None:
    group.recv(size := array.array("q", [0]), source)
    group.recv(pickled := bytearray(size[0]), source)
    outlines = pickle.loads(pickled)
    if len(outlines) != len(objects):
        raise Error(f"catch_up got {len(objects)} objects on rank {group.rank}, but {len(outlines)} on rank {source}")
    receiver = _Receiver(objects, group, source)
    for number, (own, outline) in enumerate(zip(objects, outlines, strict=True), 1):
        if receiver.fill(own, outline) is not own:
            raise Error(
                f"catch_up cannot fill object {number} of rank {group.rank} in place: "
                f"it differs in type or shape from that of rank {source}"
            )


class _Receiver:
    def __init__(self, objects: tuple[Any, ...], group: Group, source: int) -> None:
        self._objects, self._group, self._source = objects, group, source
        self._meshes: dict[object, Any] = {}

    def fill(self, own: Any, outline: Any) -> Any:
        """Return the source's value, which is `own` if that can hold it."""
        if isinstance(outline, _Stateful):
            if not _is_stateful(own):
                raise Error(f"catch_up: rank {self._group.rank} has no object to load a state_dict into, but {own!r}")
            own.load_state_dict(self.fill(own.state_dict(), outline.state))
            return own
        if isinstance(outline, dict):
            return self._fill_dict(own if isinstance(own, dict) else copy.copy(outline), outline)
        if isinstance(outline, list | tuple):
            old = own if isinstance(own, list | tuple) else ()
            items = [self.fill(old[i] if i < len(old) else None, item) for i, item in enumerate(outline)]
            if not (isinstance(own, list) and isinstance(outline, list)):
                return _sequence_like(outline, items)
            own[:] = items
            return own
        if isinstance(outline, _Buffer):
            return self._fill_buffer(own, outline)
        if isinstance(outline, _Array):
            return self._fill_array(own, outline)
        if isinstance(outline, _Tensor):
            return self._fill_tensor(own, outline)
        if isinstance(outline, _DTensor):
            return self._fill_dtensor(own, outline)
        return outline

    def _fill_dict(self, own: dict[Any, Any], outline: dict[Any, Any]) -> Any:
        items = [(key, self.fill(own.get(key), item)) for key, item in outline.items()]
        own.clear()
        for key, item in items:
            own[key] = item
        return own

    def _fill_buffer(self, own: Any, outline: _Buffer) -> Any:
        if _placeholder(own) != outline:
            code = outline.typecode
            own = (array.array(code, bytes(array.array(code).itemsize)) if code else bytearray(1)) * outline.length
        self._group.recv(own, self._source)
        return own

    def _fill_array(self, own: Any, outline: _Array) -> Any:
        numpy = sys.modules["numpy"]  # unpickling the dtype has imported it
        if _placeholder(own) != outline or not own.flags.writeable:
            own = numpy.empty(outline.shape, outline.dtype)
        landing = numpy.asarray(own) if own.flags.c_contiguous else numpy.empty(outline.shape, outline.dtype)
        self._group.recv(_bytes_of(landing), self._source)
        if not own.flags.c_contiguous:
            own[...] = landing
        return own

    def _fill_tensor(self, own: Any, outline: _Tensor) -> Any:
        torch = sys.modules["torch"]
        if not (isinstance(_placeholder(own), _Tensor) and (own.shape, own.dtype) == (outline.shape, outline.dtype)):
            own = torch.empty(outline.shape, dtype=outline.dtype, device=outline.device)
        direct = own.is_cpu and own.is_contiguous() and not own.is_conj()
        landing = own if direct else torch.empty(outline.shape, dtype=outline.dtype, device="cpu")
        self._group.recv(landing, self._source)
        if not direct:
            own.detach().copy_(landing)
        return own

    def _fill_dtensor(self, own: Any, outline: _DTensor) -> Any:
        mesh = own.device_mesh if _is_dtensor(own) else self._mesh(outline.mesh)
        if _shard(mesh, outline.placements) != outline.shard:
            raise StateLost(
                f"rank {self._group.rank} needs another shard than rank {self._source} holds: "
                "catch_up's group= must name the replicas of a shard"
            )
        if _placeholder(own) == outline:
            self._fill_tensor(_local(own), outline.local)
            return own
        local, shape = self._fill_tensor(None, outline.local), sys.modules["torch"].Size(outline.shape)
        dtensor = sys.modules["torch.distributed.tensor"].DTensor
        return dtensor.from_local(local, mesh, outline.placements, shape=shape, stride=outline.stride)

    def _mesh(self, layout: object) -> Any:
        """A fresh optimizer has no state to take a mesh from, but its parameters have one."""
        if not self._meshes:
            meshes = (tensor.device_mesh for tensor in self._tensors() if _is_dtensor(tensor))
            self._meshes = {_mesh_layout(mesh): mesh for mesh in meshes}
        if layout not in self._meshes:
            raise Error(f"catch_up: rank {self._group.rank} has no DTensor on a mesh like {layout}, to make another")
        return self._meshes[layout]

    def _tensors(self) -> Iterator[Any]:
        for each in self._objects:
            leaves: list[Any] = []
            _outline(getattr(each, "param_groups", each), leaves)
            yield from leaves

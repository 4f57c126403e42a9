"""Arrays and trees between JAX and torch, and the one quantizer."""

import dataclasses
import gc
import time
import weakref
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch import Tensor

from jquant import array as packed_array
from jquant.array import QuantArray, is_packed
from jquant.array.ops.relayout import relayout
from jquant.array.sharding.placement import all_gather, unsharded
from jquant.calibration.observers import with_output_shift
from jquant.formats.activations import Activations
from jquant.formats.scheme import Scheme
from jquant.formats.spec import INPUT_PARTS
from jquant.quantizer.inputs import Inputs
from jquant.quantizer.tree import quantize_layer
from jquant.utils.errors import naming
from jquant.utils.forks import check_not_forked
from torch_bridge.arrays import from_numpy, to_numpy, torch_dtype
from torch_bridge.form import ADAPTER
from torch_bridge.packed import Packed, file_dtype
from torch_bridge.tensor import QuantTensor

# Seconds. To stop waiting costs only memory, for a while.
_PATIENCE = 1.0


def to_torch(tree: Any) -> Any:
    """Converts arrays from JAX to torch, bit for bit.

    Memory is shared where it can be, so clone a tensor before changing it in place.

    Args:
        tree: A JAX array, a NumPy array or a `QuantArray`, or any tree of them.

    Returns:
        The tree with a tensor for each array. A `QuantArray` becomes a read-only tensor that is
        still packed. An array that is there twice stays one, and other leaves stay as they are.

    Examples:
        >>> weight = torch_bridge.to_torch(jquant.quantize(jnp.eye(64), "int8"))
        >>> (torch.ones(2, 64) @ weight).shape
        torch.Size([2, 64])
    """
    return _map_once(_leaf_to_torch, tree)


def to_jax(tree: Any) -> Any:
    """Converts tensors from torch to JAX, bit for bit.

    Memory is shared where it can be, so leave the tensors unchanged afterwards.

    Args:
        tree: A tensor, packed or not, or any tree of them. For a module, use `to_flax`.

    Returns:
        The tree with a JAX array for each tensor, and a `QuantArray` for each packed one. 64-bit
        values, which JAX would narrow by default, become NumPy arrays.

    Examples:
        >>> layer = torch_bridge.QuantLinear(64, 16, scheme="int4")
        >>> torch_bridge.to_jax(layer.weight)
        QuantArray(int4-g32-sym, float32[16, 64])
    """
    return _map_once(_leaf_to_jax, tree)


def quantize(
    name: str, weight: Tensor, scheme: Scheme, transposed: bool, inputs: Inputs | Packed | None
) -> Packed:
    """`inputs` is the weight's inputs part, or a packed weight whose own it takes over."""
    with naming(name):
        dtype = torch_dtype(file_dtype(weight.dtype))
    borrowed: list[weakref.ref] = []
    values = _tensor_to_jax(weight.detach().to(dtype), borrowed)
    if isinstance(inputs, Packed):
        inputs = _inputs_of(inputs, values.mT if transposed else values)
        scheme = dataclasses.replace(scheme, activations=inputs.how)
    packed = _to_packed(
        quantize_layer(name, values, scheme, -1 if transposed else -2, inputs=inputs)
    )
    del values
    _wait_for_release(borrowed)
    return packed.to(weight.device, weight.dtype)


def _inputs_of(packed: Packed, w: jax.Array) -> Inputs:
    """A packed weight's inputs part, for another weight [in, out]."""
    named = packed.named_parts()
    parts = {name: _tensor_to_jax(named[name].flatten()) for name in named.keys() & INPUT_PARTS}
    return with_output_shift(Inputs(packed.spec.activations or Activations(), parts), w)


def _wait_for_release(borrowed: list[weakref.ref]) -> None:
    """XLA's worker drops its inputs just after the result is ready, and JAX at a collection."""
    deadline = time.monotonic() + _PATIENCE
    gc.collect(0)
    while any(array() is not None for array in borrowed) and time.monotonic() < deadline:
        time.sleep(1e-3)
        gc.collect(0)


def _map_once(convert: Callable[[Any], Any], tree: Any) -> Any:
    leaves, structure = jax.tree.flatten(tree, is_leaf=is_packed)
    unique = {id(leaf): leaf for leaf in leaves}
    converted = {key: convert(leaf) for key, leaf in unique.items()}
    return jax.tree.unflatten(structure, [converted[id(leaf)] for leaf in leaves])


def _leaf_to_torch(leaf: Any) -> Any:
    if is_packed(leaf):
        return QuantTensor(_to_packed(leaf))
    return _array_to_torch(leaf) if isinstance(leaf, jax.Array | np.ndarray | np.generic) else leaf


def _leaf_to_jax(leaf: Any) -> Any:
    if isinstance(leaf, torch.nn.Module):
        raise ValueError(f"to_jax takes tensors, not a {type(leaf).__name__}. Use to_flax.")
    if not isinstance(leaf, QuantTensor):
        return _tensor_to_jax(leaf) if isinstance(leaf, Tensor) else leaf
    parts = leaf.packed.named_parts()
    parts["codes"] = parts["codes"].view(torch.uint32)
    spec = leaf.packed.spec._replace(dtype=file_dtype(leaf.dtype))
    arrays = {name: _tensor_to_jax(part) for name, part in parts.items()}
    adapter = tuple(arrays.pop(name) for name in ADAPTER if name in arrays)
    return QuantArray(spec, adapter=adapter or None, **arrays)


def _to_packed(q: QuantArray) -> Packed:
    packed_array.check(q)
    q = relayout(q if q.spec.shards is None else jax.tree.map(all_gather, unsharded(q)))
    arrays = packed_array.parts(q) | dict(zip(ADAPTER, q.adapter or (), strict=False))
    parts = {name: _array_to_torch(part) for name, part in arrays.items()}
    return Packed(q.spec, packed_array.matrix_size(q), parts)


def _array_to_torch(array: Any) -> Tensor:
    if isinstance(array, jax.core.Tracer) or jnp.issubdtype(array.dtype, jax.dtypes.extended):
        raise ValueError(
            f"{array!r:.80} has no plain values to give torch. Convert outside of jit, and take "
            "a key's bits with jax.random.key_data."
        )
    dtype = torch_dtype(array.dtype)
    if isinstance(array, jax.Array) and len(array.devices()) == 1:
        (device,) = array.devices()
        if device.platform == "cpu" or (device.platform == "gpu" and torch.cuda.is_available()):
            try:
                return torch.from_dlpack(array.block_until_ready())
            except RuntimeError:  # Older torch knows no 8-bit floats in DLPack.
                return torch.from_dlpack(array.view(np.uint8).block_until_ready()).view(dtype)
    return from_numpy(np.asarray(array))


def _tensor_to_jax(tensor: Tensor, borrowed: list[weakref.ref] | None = None) -> Any:
    """Adds to `borrowed` the array through which JAX may borrow the tensor's memory."""
    check_not_forked()
    if tensor.is_cuda and tensor.itemsize < 8 and jax.default_backend() == "gpu":
        return jnp.from_dlpack(tensor.detach().contiguous())
    values = to_numpy(tensor)
    if borrowed is not None:
        borrowed.append(weakref.ref(values))
    fits = jax.dtypes.canonicalize_dtype(values.dtype) == values.dtype
    return jax.device_put(values, may_alias=True).block_until_ready() if fits else values

"""A `QuantArray` in the file layout, in Flax's state dicts, and in `jax.export`."""

import dataclasses
import json
from typing import Any, TypeVar

import flax.serialization
import jax
import numpy as np

from jquant.array.quant_array import QuantArray, check, matrix_size, parts, refuse_adapter
from jquant.array.sharding.placement import all_gather, unsharded
from jquant.formats import cuts, scheme, spec
from jquant.formats.plain import PlainTensor
from jquant.utils.errors import check_choice
from jquant.utils.forks import check_not_forked

Class = TypeVar("Class", bound=type)


def to_plain(q: QuantArray) -> PlainTensor:
    check(q)
    refuse_adapter(q)
    q = unsharded(q)
    arrays = {name: all_gather(part) for name, part in parts(q).items()}
    return PlainTensor.from_memory(q.spec, arrays, *matrix_size(q))


def from_plain(tensor: PlainTensor) -> QuantArray:
    check_not_forked()
    return QuantArray(tensor.spec, **jax.device_put(tensor.to_memory(), may_alias=True))


def _to_state(q: QuantArray) -> dict[str, Any]:
    # Linen also passes each attribute of a module through its state, traced or not.
    concrete = all(
        isinstance(part, jax.Array | np.ndarray) and not isinstance(part, jax.core.Tracer)
        for part in parts(q).values()
    )
    return to_plain(q).to_arrays() if concrete else {"traced": parts(q)}


def _from_state(target: QuantArray, state: object) -> QuantArray:
    if not isinstance(state, dict):
        raise ValueError(f"Cannot restore a float array into {target!r}. Use jquant.quantize_tree.")
    if "traced" in state:
        return dataclasses.replace(target, **state["traced"])
    q = from_plain(PlainTensor.from_arrays(state))
    if (q.scheme, q.shape) != (target.scheme, target.shape):
        raise ValueError(f"The state holds {q!r}, but the target is {target!r}.")
    return q


def exportable(cls: Class) -> Class:
    """Lets an export hold a pytree class. Its static parts are JSON, so reading runs no code.

    They may hold the records of `spec`, `scheme` and `cuts`, which are stored by name: rename
    none of those classes or their fields.
    """
    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name=f"jquant.{cls.__name__}",
        serialize_auxdata=lambda static: json.dumps(_encoded(static)).encode(),
        deserialize_auxdata=_read,
    )
    return cls


def _field_names(cls: type) -> tuple[str, ...]:
    if dataclasses.is_dataclass(cls):
        return tuple(field.name for field in dataclasses.fields(cls))
    return getattr(cls, "_fields", ())


def _records() -> dict[str, type]:
    members = (member for module in (scheme, spec, cuts) for member in vars(module).values())
    return {cls.__name__: cls for cls in members if isinstance(cls, type) and _field_names(cls)}


def _encoded(value: Any) -> Any:
    if isinstance(value, np.dtype):
        return {"dtype": value.name}
    if (cls := type(value)) in _records().values():
        fields = {name: _encoded(getattr(value, name)) for name in _field_names(cls)}
        return {"record": cls.__name__, "fields": fields}
    if cls is tuple:
        return list(map(_encoded, value))
    if isinstance(value, bool | int | float | str | None):
        return value
    raise ValueError(f"jax.export cannot store {value!r}, a {cls.__name__}.")


def _decoded(value: Any) -> Any:
    match value:
        case {"dtype": str(name)}:
            return np.dtype(name)
        case {"record": str(name), "fields": dict(fields)}:
            check_choice("record", name, records := _records())
            return records[name](**{key: _decoded(field) for key, field in fields.items()})
        case list():
            return tuple(map(_decoded, value))
    return value


def _read(data: bytes) -> Any:
    try:
        return _decoded(json.loads(data))
    except (TypeError, ValueError) as error:
        raise ValueError(
            f"The export is damaged, or another version of jquant made it ({error}). "
            "Export the function again."
        ) from None


exportable(QuantArray)
flax.serialization.register_serialization_state(QuantArray, _to_state, _from_state)

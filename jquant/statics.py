"""Lets `jax.export` store our pytrees. Their static parts are JSON, and reading runs no code."""

import dataclasses
import json
from typing import Any, TypeVar

import jax
import numpy as np

from jquant import scheme, spec
from jquant.errors import check_choice
from jquant.sharding import cuts

Class = TypeVar("Class", bound=type)


def exportable(cls: Class) -> Class:
    """Registers a pytree class. Its static parts may hold the records of `spec` and `scheme`."""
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

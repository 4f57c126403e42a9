"""A rule's `activations`, and a config's `kv_cache`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jquant.activations import DEFAULTS, Activations, CacheRounding
from jquant.config import values
from jquant.errors import check_choice, naming

ALPHA = 0.5


def read_activations(value: object) -> Activations:
    with naming("activations"):
        how = _read(_fields(value, list(DEFAULTS)))
        if how == Activations():
            raise ValueError(f"{value!r:.80} does nothing. Give a 'format', or remove it.")
    return how


def read_cache(value: object) -> CacheRounding | None:
    if value is None:
        return None
    with naming("kv_cache"):
        fields = _fields(value, ["format", "scale", "rounding", "peaks"])
        peaks, how = fields.pop("peaks", None), _read(fields)
        if how.format is None:
            raise ValueError("the key 'format' is missing.")
        check_choice("scale", how.scale, ("token", "abs_max"))
        if peaks is not None and not how.is_static:
            raise ValueError("'peaks' needs the scale 'abs_max'.")
        return CacheRounding(how) if peaks is None else CacheRounding(how).with_peaks(peaks)


def _fields(value: object, keys: Sequence[str]) -> dict[str, Any]:
    """A lone word is a format."""
    return values.fields_of(value if isinstance(value, Mapping) else {"format": value}, (), keys)


def _read(fields: Mapping[str, Any]) -> Activations:
    given = {name: value for name, value in fields.items() if value is not None}
    return Activations(**{name: _reader(name)(name, value) for name, value in given.items()})


def _reader(name: str) -> Callable[[str, Any], Any]:
    readers: dict[type, Any] = {bool: values.boolean, int: values.integer, float: values.number}
    if name == "smooth":
        return _alpha
    return readers.get(type(DEFAULTS[name]), lambda _, value: values.word(value))


def _alpha(name: str, value: object) -> float:
    try:
        return values.number(name, value)
    except ValueError:
        return ALPHA * values.boolean(name, value)

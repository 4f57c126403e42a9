"""The values of a config, as people write them: `"4"` and `4.0` for 4, `"true"`, `"NF4"`."""

import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jquant.utils.errors import check_choice

_TRUTHS = {"true": True, "false": False, "yes": True, "no": False, "1": True, "0": False}


def fields_of(
    value: object, required: Sequence[str] = (), optional: Sequence[str] | None = ()
) -> dict[str, Any]:
    """An object's fields, by lower-case key. With `optional=None`, any other key may be there."""
    if not isinstance(value, Mapping):
        keys = f" with the keys {list(required)}" if required else ""
        raise ValueError(f"expected an object{keys}, not {value!r:.80}.")
    fields = {word(key): field for key, field in value.items()}
    if len(fields) < len(value):
        raise ValueError(f"the keys {list(value)} repeat one another. Keep one of each.")
    for key in fields if optional is not None else ():
        check_choice("key", key, [*required, *(optional or ())])
    for key in required:
        if key not in fields:
            raise ValueError(f"the key {key!r} is missing.")
    return fields


def word(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def choice(name: str, value: object, options: Collection[str]) -> str:
    check_choice(name, word(value), options)
    return word(value)


def number(name: str, value: Any) -> float:
    if isinstance(value, str | numbers.Real) and not isinstance(value, bool):
        try:
            if math.isfinite(float(value)):
                return float(value)
        except (ValueError, OverflowError):
            pass
    raise ValueError(f"{name!r} is {value!r:.80}, but must be a number.")


def integer(name: str, value: object, options: Collection[int] = ()) -> int:
    if not (result := number(name, value)).is_integer():
        raise ValueError(f"{name!r} is {value!r}, but must be a whole number.")
    if options and result not in options:
        raise ValueError(f"{name!r} is {value!r}, but must be one of {list(options)}.")
    return int(result)


def positive(name: str, value: object) -> int:
    if (result := integer(name, value)) < 1:
        raise ValueError(f"{name!r} is {value!r}, but must be 1 or more.")
    return result


def boolean(name: str, value: object) -> bool:
    if (result := _TRUTHS.get(word(str(value)))) is None:
        raise ValueError(f"{name!r} is {value!r:.80}, but must be true or false.")
    return result

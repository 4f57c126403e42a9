"""What is static about a packed matrix, as the string that torch's operators take."""

import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

from jquant.scheme import Scheme
from jquant.spec import FLOAT_DTYPES, Spec, padding_for


class Form(NamedTuple):
    """How to read a list of parts.

    Attributes:
        spec: Its `dtype` and `transposed` mean nothing here.
        size: The inputs and the outputs.
        names: What each part is; see `jquant.spec`.
    """

    spec: Spec
    size: tuple[int, int]
    names: tuple[str, ...]


def write_form(spec: Spec, size: tuple[int, int], names: Iterable[str]) -> str:
    return json.dumps([str(spec.scheme), size, spec.outer_tile, list(names), spec.layout])


@functools.lru_cache(maxsize=1024)
def read_form(text: str) -> Form:
    scheme, size, outer_tile, names, layout = json.loads(text)
    padding = padding_for(*size)
    spec = Spec(Scheme.parse(scheme), FLOAT_DTYPES[0], False, padding, tuple(outer_tile), layout)
    return Form(spec, tuple(size), tuple(names))

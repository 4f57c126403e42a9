"""What is static about a packed matrix, as the string that torch's operators take."""

import functools
import json
from collections.abc import Iterable
from typing import NamedTuple

from jquant.formats.activations import Activations
from jquant.formats.scheme import Scheme
from jquant.formats.spec import FLOAT_DTYPES, INPUT_PARTS, Spec

# An adapter's factors, [..., in, rank] and [..., rank, out]. They follow all the other parts.
ADAPTER = ("adapter_down", "adapter_up")


class Form(NamedTuple):
    """How to read a list of parts.

    Attributes:
        spec: Its `dtype` and `transposed` mean nothing here.
        size: The inputs and the outputs.
        names: What each part is; see `jquant.formats.spec`.
    """

    spec: Spec
    size: tuple[int, int]
    names: tuple[str, ...]


def write_form(spec: Spec, size: tuple[int, int], names: Iterable[str]) -> str:
    how = spec.activations and spec.activations.to_dict()
    return json.dumps([str(spec.scheme), size, spec.outer_tile, list(names), spec.layout, how])


@functools.lru_cache(maxsize=1024)
def read_form(text: str) -> Form:
    scheme, size, outer_tile, names, layout, how = json.loads(text)
    size = tuple(size)
    spec = Spec(Scheme.parse(scheme), FLOAT_DTYPES[0], False, size, tuple(outer_tile), layout)
    return Form(spec._replace(activations=how and Activations(**how)), size, tuple(names))


@functools.lru_cache(maxsize=1024)
def without_inputs(text: str, rotating: bool = False) -> str:
    """The form of the weight as it is stored. The parts that it leaves out are the last ones.

    If the core is `rotating` the inputs, it keeps its Hadamard blocks.
    """
    spec, size, names = read_form(text)
    kept = [name for name in names if name not in (*INPUT_PARTS, *ADAPTER)]
    return write_form(spec if rotating else spec._replace(activations=None), size, kept)

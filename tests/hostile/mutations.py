"""Seeded damage to JSON, arrays and bytes."""

import copy
import dis
import math
import os
import random
import re
import warnings
from pathlib import Path

import ml_dtypes
import numpy as np

import jquant

# JQUANT_FUZZ=50 runs 50 times as many cases.
_EFFORT = float(os.environ.get("JQUANT_FUZZ", 1))
_NUMBERS = [
    0,
    1,
    -1,
    2,
    3,
    4,
    8,
    16,
    33,
    2**31 - 1,
    2**31,
    2**63,
    10**400,
    0.5,
    -2.5,
    1e-320,
    1e308,
]
_WORDS = ["", " ", "4", "true", "x", "*", "(", "re:[", "\0", "\ud800", "../x", "int8", "group"]
_NESTS = [[], {}, [[]], [{}], [None], [0, 0], [2**62, 1], ["x"], {"x": None}, {"": {"x": []}}]
ODD = [None, True, False, math.nan, math.inf, *_NUMBERS, *_WORDS, *_NESTS]
_DTYPES = ["?", "u1", "i1", "i2", "i4", "u4", "i8", "f2", "f4", "f8", "c8", ml_dtypes.bfloat16]
_DTYPES += [ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e8m0fnu]


def fuzz(attempt, count, file=""):
    """Each attempt must succeed or be refused well, and both must happen."""
    refused, count = 0, int(count * _EFFORT)
    for seed in range(count):
        try:
            with warnings.catch_warnings(action="ignore"):
                refused += _is_refused(attempt, seed, file)
        except BaseException as error:
            error.add_note(f"with seed {seed}")
            raise
    assert 0 < refused < count


def _is_refused(attempt, seed, file):
    try:
        attempt(random.Random(seed))
    except (ValueError, OSError) as error:
        check_refusal(error, file)
        return True
    return False


def check_refusal(error, file):
    """It names the file, and jquant worded its cause: no library's own error came through."""
    assert re.search(file if isinstance(file, str) else re.escape(str(file)), str(error))
    while (source := _source_of(error)).tb_frame.f_code.co_name == "naming":
        error = error.__context__  # That only put a name in front.
    code = source.tb_frame.f_code
    assert Path(code.co_filename).is_relative_to(Path(jquant.__file__).parent)
    assert dis.opname[code.co_code[source.tb_lasti]] == "RAISE_VARARGS"


def _source_of(error):
    source = error.__traceback__
    while source.tb_next:
        source = source.tb_next
    return source


def mutated_json(value, rng):
    """With a node or two replaced, dropped, or copied from elsewhere in it."""
    root = [copy.deepcopy(value)]
    for _ in range(rng.choice([1, 1, 2])):
        places = list(_places(root))
        (parent, key), (other, other_key) = rng.choice(places), rng.choice(places)
        if (choice := rng.random()) < 0.1 and parent is not root:
            del parent[key]
        else:
            parent[key] = copy.deepcopy(other[other_key] if choice < 0.2 else rng.choice(ODD))
    return root[0]


def _places(node):
    """Of a long list, only the start."""
    for key in list(node) if isinstance(node, dict) else range(min(len(node), 6)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from _places(node[key])


def mutated_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3) if data else 0):
        at, size = rng.randrange(len(data)), rng.choice([1, 1, 4, 8])
        patch = rng.choice([bytes(size), b"\xff" * size, b"\x7f" * size, rng.randbytes(size)])
        patch = rng.choice([patch, bytes([data[at] ^ 1 << rng.randrange(8)])])[: len(data) - at]
        data[at : at + len(patch)] = patch
    return bytes(data)


def mutated_array(array, rng):
    array = np.ascontiguousarray(array)
    changes = [
        lambda: np.zeros(array.shape, rng.choice(_DTYPES)),
        lambda: np.frombuffer(mutated_bytes(array.tobytes(), rng), array.dtype).reshape(
            array.shape
        ),
        lambda: np.frombuffer(rng.randbytes(array.nbytes), array.dtype).reshape(array.shape),
        lambda: np.resize(array, [rng.choice([0, 1, 2, 7, 32]) for _ in range(rng.randrange(4))]),
        lambda: array[..., : rng.choice([0, 1, -1])],
        lambda: array[: rng.choice([0, 1, -1])],
        lambda: rng.choice([array.T, array.ravel(), array[None]]),
    ]
    return rng.choice(changes)()


def mutated_arrays(arrays, rng):
    arrays, name = dict(arrays), rng.choice(sorted(arrays))
    array = arrays.pop(name)
    return arrays if rng.random() < 0.1 else arrays | {name: mutated_array(array, rng)}

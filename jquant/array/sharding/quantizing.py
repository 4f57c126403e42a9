"""Quantizes a weight that lies on a mesh, into the codes that one device would choose."""

import math
from collections.abc import Callable
from typing import Any

import jax
from jax.sharding import NamedSharding

from jquant.array.quant_array import QuantArray, with_spec
from jquant.array.sharding import ops, placement
from jquant.formats.cuts import INPUTS, UNITS
from jquant.formats.scheme import FOREIGN_METHODS, Scheme


def unit(scheme: Scheme, side: int) -> int | None:
    """A side can be quantized in pieces that are multiples of this. None: only as a whole."""
    tile, foreign = scheme.tile[side], scheme.method in FOREIGN_METHODS
    whole = foreign or scheme.row.two_level or scheme.rounding == "stochastic"
    shares_factors = scheme.double_quant and (side == INPUTS or tile != 1)
    if tile is None or whole or shares_factors or (side == INPUTS and scheme.activations):
        return None
    return math.lcm(tile, UNITS[side])


def quantize_shards(
    pack: Callable[[Any], QuantArray],
    w: jax.Array,
    scheme: Scheme,
    transposed: bool,
    sharding: NamedSharding,
) -> QuantArray:
    """The packed weight, split as `w` is. Under `jit`, each device packs its own, if it can."""
    mesh, shards = sharding.mesh, placement.shards_for(w.shape, transposed, sharding)
    rows, columns = shards.cuts
    apart = all(
        cut.num_shards == 1 or (cut.is_even and cut.length % (unit(scheme, side) or math.inf) == 0)
        for side, cut in enumerate(shards.cuts, INPUTS)
    )
    if not (apart and isinstance(w, jax.core.Tracer)):
        return placement.placed(pack(placement.all_gather(w)), mesh, shards)
    out = placement.spec_of([*shards.stack, rows.axes, columns.axes])
    q = ops.mapped(pack, mesh.abstract_mesh, (sharding.spec,), out)(w)
    return with_spec(q, size=(rows.size, columns.size), shards=shards)

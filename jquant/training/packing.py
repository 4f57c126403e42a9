"""Packs weights whose codes training has chosen, with no quantizer in between."""

import functools
import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import QuantArray, is_packed, with_spec
from jquant.array.ops.codes import encode
from jquant.array.ops.decode import dequantize
from jquant.array.sharding.placement import all_gather
from jquant.array.views import View
from jquant.formats import FORMATS
from jquant.formats.layout import LAYOUTS
from jquant.formats.scheme import Scheme, Tile, stored
from jquant.formats.spec import Spec
from jquant.quantizer.tree import Packer, Site
from jquant.training import named
from jquant.training.transform import MoQState
from jquant.utils.errors import naming

_WIDTHS = [row.bits for row in FORMATS.values() if row.kind == "int"]
# With fewer weights in a tile, its float32 scale outweighs 2-bit codes.
_SMALL_TILE = 16


def moq_grids(state: Any) -> Packer:
    """Lets the weights that `moq` trained be packed with no further loss.

    Each weight keeps the grid that `moq` last rounded it to. One that it never rounded stays float.

    Args:
        state: An optimizer's state that holds `moq`'s, or an `nnx.Optimizer`.

    Returns:
        A config for `quantize_tree` and both Flax `quantize_model`s. Give them the parameters of
        the same step as `state`. Their `donate` frees the floats once all are packed.
    """
    nodes = jax.tree.leaves(getattr(state, "opt_state", state), is_leaf=_is_moq)
    if not (states := list(filter(_is_moq, nodes))):
        raise ValueError("The optimizer's state has none of moq's. Chain jquant.training.moq.")
    records = {
        name: named.leaves(grid) | {"bits": each.bits[name][...]}
        for each in states
        for name, grid in each.grids.items()
    }
    return functools.partial(_pack_sites, records)


def from_positions(
    positions: jax.Array, scheme: Scheme, scale: jax.Array, offset: jax.Array | None = None
) -> QuantArray:
    """A weight [..., in, out] from its values in units of its scales, which are rounded."""
    *stack, inputs, outputs = positions.shape
    spec = Spec(stored(scheme), np.dtype(np.float32), False, (inputs, outputs))
    margins = [(0, 0)] * len(stack) + [(0, extra) for extra in spec.padding]
    codes = jnp.pad(encode(positions, stored(scheme), None), margins)
    return QuantArray(spec, LAYOUTS[spec.layout].pack(codes, scheme.bits), scale, offset=offset)


def pack_matrix(name: str, w: jax.Array, transposed: bool, **record: Any) -> QuantArray:
    """A matrix that is [out, in] if `transposed`, given its width and its grid."""
    view = View.plain(w.shape, -1 if transposed else -2)
    with naming(name):
        return _pack(Site(name, "linear", w, name, view), **record)


def _is_moq(node: object) -> bool:
    return isinstance(node, MoQState)


def _pack_sites(records: Mapping[str, Any], sites: Sequence[Site]) -> list[QuantArray | None]:
    # A site goes by its layer's name, unless the layer has several weights.
    records = {name.rpartition(".")[0]: record for name, record in records.items()} | {**records}
    packed = {site.identity: site.weight for site in sites if is_packed(site.weight)}
    for site in sites:
        if site.identity not in packed and site.name in records:
            with naming(site.name):
                packed[site.identity] = _pack(site, **records[site.name])
    if not packed:
        raise ValueError(
            f"None of the model's weights, {[site.name for site in sites]!r:.200}, is one that moq "
            "rounded. Pack the model that was trained; quantize_tree takes each 'kernel' and "
            "'embedding'."
        )
    return [packed.get(site.identity) for site in sites]


def _pack(site: Site, bits: int, size: int, step: jax.Array, low: Any = None) -> QuantArray:
    if bits > max(_WIDTHS):
        raise ValueError(
            f"it is at {bits} bits, but integer formats have at most {max(_WIDTHS)}. Train until "
            "the width has fallen, or quantize it with a scheme."
        )
    transposed = site.view.axis == -1
    numbers = (np.arange(site.weight.size) // int(size)).reshape(site.weight.shape)
    w, groups = map(site.view.matrices, (all_gather(site.weight), numbers))
    w, groups = (w.mT, groups.mT) if transposed else (w, groups)
    name = f"int{min(width for width in _WIDTHS if width >= bits)}"
    scheme = Scheme(name, _tile(site.name, np.asarray(groups)), symmetric=low is None)
    q, exact = _on_grid(w, groups, scheme, step, low)
    if not exact:
        raise ValueError(
            "it is not on the grid that moq last used. Pass the parameters and the state of the "
            "same step, after the offset has passed and any blend has faded."
        )
    return with_spec(q, transposed=transposed, dtype=w.dtype)


@functools.partial(jax.jit, static_argnames="scheme")
def _on_grid(
    w: jax.Array, groups: jax.Array, scheme: Scheme, step: jax.Array, low: jax.Array | None
) -> tuple[QuantArray, jax.Array]:
    """The packed weight, and whether it is `w` to within the rounding of `w`'s type."""
    rows, columns = (side or size for side, size in zip(scheme.tile, w.shape[-2:], strict=True))
    tiles, wide = groups[..., ::rows, ::columns], w.astype(jnp.float32)
    positions = (wide if low is None else wide - low[groups]) / jnp.where(step, step, 1)[groups]
    q = from_positions(positions, scheme, step[tiles], None if low is None else low[tiles])
    slack = jnp.finfo(w.dtype).eps * jnp.abs(wide) + 1e-5 * jnp.abs(wide).max()
    return q, (jnp.abs(dequantize(q) - wide) <= slack).all()


def _tile(name: str, groups: np.ndarray) -> Tile:
    """The largest tile that never holds two groups."""
    rows, columns = _side(groups.mT), _side(groups)
    if rows * columns < min(_SMALL_TILE, math.prod(groups.shape[-2:])):
        warnings.warn(
            f"The groups of {name} cut across its rows, so every {rows} x {columns} weights get a "
            "scale of their own. Choose a count of groups that divides its first axis.",
            stacklevel=2,
        )
    named_tiles: dict[Any, Tile] = {
        (groups.shape[-2], 1): (None, 1),
        groups.shape[-2:]: (None, None),
    }
    return named_tiles.get((rows, columns), (rows, columns))


def _side(groups: np.ndarray) -> int:
    changes = np.diff(groups).any(tuple(range(groups.ndim - 1)))
    return math.gcd(*(np.flatnonzero(changes) + 1).tolist()) or groups.shape[-1]

"""A kernel on Auto mesh axes, when only the compiler will know how its operands lie."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.custom_partitioning import custom_partitioning
from jax.sharding import Mesh, NamedSharding

from jquant.array.quant_array import QuantArray
from jquant.array.sharding import per_device, placement, resharding
from jquant.formats import split_checks
from jquant.formats.cuts import SIDES, Axes
from jquant.formats.layout import padded_size
from jquant.utils.errors import notice_once

Kernel = Callable[[jax.Array, QuantArray], jax.Array]


def has_auto_axes(x: jax.Array, q: QuantArray) -> bool:
    mesh = placement.mesh_of(q.codes, x)
    return bool(placement.split_axes(mesh, mesh.auto_axes))


def product(kernel: Kernel, x: jax.Array, q: QuantArray) -> jax.Array:
    """x [*stack, rows, in] times q [*stack, in, out], with the kernel on each shard."""

    def partition(mesh: Mesh, operands: Any, _: Any) -> tuple:
        x, q = operands
        *stack, summed, kept = _weight_axes(mesh, q)
        taken = {axis for axes in (*stack, summed, kept) for axis in axes}
        rows = tuple(axis for axis in _axes(x)[-2] if axis not in taken)
        rows = () if x.shape[-2] % placement.device_count(mesh, rows) else rows

        def sharding(*axes: Axes) -> NamedSharding:
            return NamedSharding(mesh, placement.spec_of([*stack, *axes]))

        def of_grid(grid: Any) -> NamedSharding:
            down, across = grid.shape[-2:]
            return sharding(summed if down > 1 else (), kept if across > 1 else ())

        def on_device(x: jax.Array, q: QuantArray) -> jax.Array:
            return per_device.summed(kernel(x, q), summed)

        ins = sharding(rows, summed), jax.tree.map(of_grid, q)
        return mesh, on_device, sharding(rows, kept), ins

    function = custom_partitioning(jax.jit(lambda x, q: kernel(x, q)))
    rule, sizes = _rule(q)
    function.def_partition(partition, sharding_rule=rule, **sizes)
    return function(x, q)


def _axes(operand: Any) -> list[Axes]:
    return placement.axes_of(operand.sharding.spec, operand.ndim)


def _weight_axes(mesh: Mesh, q: QuantArray) -> list[Axes]:
    """How the codes lie, without any split that would cut through a word or a group."""
    axes = _axes(q.codes)
    for side in SIDES:
        held = padded_size(q.codes.shape, q.scheme.bits)[side]
        count = placement.device_count(mesh, axes[side])
        if count > 1 and (reason := split_checks.unsupported_reason(q, side, held // count)):
            notice_once(f"jquant gathers {q!r}, as {reason}. Place it with jquant.shard.")
            axes[side] = ()
    return axes


def _rule(q: QuantArray) -> tuple[str, dict[str, int]]:
    """Tells the compiler that rows and outputs carry their splits over to the product."""
    stack = "".join(f"s{axis} " for axis in range(q.ndim - 2))
    words, sizes = ("words", {}) if q.spec.padding[1] else ("(out bits)", {"bits": q.scheme.bits})
    grids = [f"{stack}i{at} o{at}" for at in range(1, len(resharding.matrices(q)))]
    operands = ", ".join([f"{stack}rows in", f"{stack}blocks {words}", *grids])
    return f"{operands} -> {stack}rows out", sizes

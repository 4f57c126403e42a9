"""`moq`, the optax transformation."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from jquant.config.training import DeepSpeedConfig, Moq, read_moq
from jquant.training import fake, hessian, named, schedule
from jquant.training.grids import group_size
from jquant.training.schedule import Clock, Seat

Tensors = dict[str, jax.Array]


class MoQState(NamedTuple):
    """The state of `moq`. `optax.tree.get(state, "bits")` finds a field within a chain's state.

    Attributes:
        bits: The width of each tensor, by its dotted name.
        any_precision_switch: Whether the next step will drop a width.
        overflows: How many steps have overflowed.
        eigenvalues: Each block's, as a share of the largest; 0 until one is known.
        steps: Private.
        clock: Private.
        grids: Private.
        floats: Private.
    """

    bits: Tensors
    any_precision_switch: jax.Array
    overflows: jax.Array
    eigenvalues: jax.Array
    steps: jax.Array
    clock: Clock
    grids: dict[str, Tensors]
    floats: Tensors


def moq(
    config: DeepSpeedConfig | None = None, **options: Any
) -> optax.GradientTransformationExtraArgs:
    """Mixture of Quantization: rounds every matrix after each step, to a width that falls in time.

    Chain it last. A step whose updates are not all finite is skipped. `update` needs `params`,
    and also takes `overflow=True`; with `blocks`, it needs either `value_fn`, the loss as a
    function of the parameters, or their `eigenvalues`.

    Args:
        config: A DeepSpeed config with `quantize_training` or `compression_training`, as a dict or
            a path. It keeps DeepSpeed's units. Only `keep_floats`, `seed` and `verbose` go with it.
        **options: The keywords below. With no config, `target_bits` is required.

    Keyword Args:
        start_bits, target_bits: The first width (16) and the last, from 1 to 24.
        period: The width falls by one at `period` (100) steps, then at twice that, four times...
        offset: The step at which rounding starts, and from which `period` counts (0).
        groups, symmetric, later: As in `fake_quantize`.
        rounding, seed: `"nearest"`, or `"stochastic"`, which `seed` (0) seeds.
        change_ratio: Turns on a blend with the unrounded weight, whose share is 1 at each drop and
            falls by this much a step.
        keep_floats: Adds the updates to a float32 copy, so that those under half a step count.
        blocks: Dotted module names. Each gets its own schedule, which its eigenvalue slows.
        eigenvalue_every: Computes eigenvalues only before a drop on a multiple of this step (1).
        max_iter, tol, stability: As in `eigenvalues`.
        verbose: Prints each drop.

    Returns:
        An optax transformation, whose state is a `MoQState`. `moq_grids` packs what it trained.

    Examples:
        >>> import optax
        >>> moq = jquant.training.moq(start_bits=8, target_bits=4, period=1)
        >>> optimizer = optax.chain(optax.sgd(0.1), moq)
        >>> params = grads = {"kernel": jnp.eye(64)}
        >>> updates, state = optimizer.update(grads, optimizer.init(params), params)
        >>> int(optax.tree.get(state, "bits")["kernel"])
        7
    """
    settings = read_moq(config, options)
    return optax.GradientTransformationExtraArgs(
        functools.partial(_init, settings), functools.partial(_update, settings)
    )


def _init(moq: Moq, params: Any) -> MoQState:
    weights, clock = named.floats(params), schedule.start(moq)
    seats = _seats(moq, weights)
    state = MoQState(
        bits={name: clock.widths[seat.track] for name, seat in seats.items()},
        any_precision_switch=schedule.will_switch(moq, clock),
        overflows=jnp.int32(0),
        eigenvalues=jnp.zeros(len(moq.blocks) or 1, jnp.float32),
        steps=jnp.int32(0),
        clock=clock,
        grids={name: _empty_grid(moq, weights[name]) for name in seats},
        floats={name: weights[name].astype(jnp.float32) for name in seats if moq.keep_floats},
    )
    # A copy, so that the state and the parameters can both be donated.
    return jax.tree.map(jnp.array, state)


def _update(
    moq: Moq,
    updates: Any,
    state: MoQState,
    params: Any = None,
    *,
    overflow: Any = False,
    eigenvalues: Any = None,
    value_fn: Callable[[Any], jax.Array] | None = None,
    **_: Any,
) -> tuple[Any, MoQState]:
    if params is None:
        raise ValueError("moq rounds the parameters: call update(updates, state, params).")
    state = state._replace(steps=state.steps + 1)
    keys = jax.random.split(jax.random.fold_in(jax.random.key(moq.seed), state.steps))
    if eigenvalues is not None:
        state = state._replace(eigenvalues=schedule.relative(jnp, moq, eigenvalues))
    elif moq.blocks:
        state = state._replace(eigenvalues=_measured(moq, state, params, value_fn, keys[0]))
    weights = named.floats(params)
    seats = tuple(_seats(moq, weights).items())
    changes, state = _step(moq, seats, named.floats(updates), state, weights, overflow, keys[1])
    return named.replace(updates, changes), state


def _measured(
    moq: Moq, state: MoQState, params: Any, loss: Callable[..., Any] | None, key: jax.Array
) -> jax.Array:
    if loss is None:
        raise ValueError(
            "With blocks, moq needs the Hessian's eigenvalues: call update(..., value_fn=loss), "
            "where loss(params) is a scalar, or update(..., eigenvalues=...)."
        )

    def measure() -> jax.Array:
        found = hessian.eigenvalues(loss, params, moq.blocks, key, **moq.iteration._asdict())
        return schedule.relative(jnp, moq, found)

    wanted = state.any_precision_switch & (state.steps % moq.eigenvalue_every == 0)
    return lax.cond(wanted, measure, lambda: state.eigenvalues)


@functools.partial(jax.jit, static_argnames=("moq", "seats"))
def _step(
    moq: Moq,
    seats: tuple[tuple[str, Seat], ...],
    changes: Tensors,
    state: MoQState,
    weights: Tensors,
    overflow: jax.Array,
    key: jax.Array,
) -> tuple[Tensors, MoQState]:
    finite = jnp.stack([jnp.isfinite(change).all() for change in changes.values()]).all()
    changes = {name: jnp.where(finite, change, 0) for name, change in changes.items()}
    overflow = ~finite | overflow
    clock, bits, ratios = _advance(moq, state, [seat for _, seat in seats])
    # As in DeepSpeed, a schedule with eigenvalues goes on through an overflow.
    skipped = overflow & (not moq.blocks)
    idle, new = skipped | clock.waiting, state._replace(clock=clock, bits={}, grids={}, floats={})
    for index, (name, _) in enumerate(seats):
        weight = weights[name].astype(jnp.float32)
        x = state.floats.get(name, weight) + changes[name]
        own_key = jax.random.fold_in(key, index) if moq.stochastic else None
        values, step, low = fake.rounded(x, bits[index], schedule.form_of(moq), own_key)
        if moq.change_ratio is not None:
            values = ratios[index] * x + (1 - ratios[index]) * values
        # In float32, so that adding it to a 16-bit weight gives just the rounded value.
        changes[name] = jnp.where(idle, changes[name], values - weight)
        grid = {"step": step} if moq.symmetric else {"step": step, "low": low}
        new.bits[name], new.grids[name] = bits[index], state.grids[name] | grid
        new.floats.update({name: x} if moq.keep_floats else {})
    new = optax.tree.where(skipped, state._replace(floats=new.floats), new)
    if moq.verbose:
        _log(moq, state, new.clock)
    switch = schedule.will_switch(moq, new.clock)
    return changes, new._replace(any_precision_switch=switch, overflows=new.overflows + overflow)


def _advance(moq: Moq, state: MoQState, seats: list[Seat]) -> tuple[Clock, jax.Array, jax.Array]:
    """The clock after a step, and the width and the ratio that each tensor met."""

    def visit(clock: Clock, seat: Seat) -> tuple[Clock, tuple[jax.Array, jax.Array]]:
        clock = schedule.visit(jnp, moq, clock, seat, state.eigenvalues)
        return clock, (clock.widths[seat.track], clock.ratio)

    columns = Seat(*map(jnp.array, zip(*seats, strict=True)))
    clock, met = lax.scan(visit, schedule.tick(jnp, moq, state.clock), columns)
    return clock, *met


def _log(moq: Moq, state: MoQState, clock: Clock) -> None:
    facts = state.steps, state.clock, clock, state.eigenvalues
    report = functools.partial(jax.debug.callback, functools.partial(schedule.report, moq), *facts)
    lax.cond((state.clock.widths != clock.widths).any(), report, lambda: None)


def _seats(moq: Moq, weights: Tensors) -> dict[str, Seat]:
    return schedule.seats(moq, {name: weight.shape for name, weight in weights.items()})


def _empty_grid(moq: Moq, weight: jax.Array) -> Tensors:
    """What packing needs: the size of a group, and each group's step and lowest value."""
    size = group_size(weight.shape, schedule.form_of(moq))
    zeros = jnp.zeros(-(-weight.size // size), jnp.float32)
    return {"size": jnp.int32(size), "step": zeros} | ({} if moq.symmetric else {"low": zeros})

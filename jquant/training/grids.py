"""MoQ's rounding of a tensor to a grid. `xp` is `jax.numpy` or `torch`, which agree on all used."""

import math
from typing import Any, NamedTuple

Array = Any

# Keeps the inverse of a step finite at any width.
_LEAST_PEAK = 2.0**-102
_TERNARY_CUT = 0.7


class Form(NamedTuple):
    """The static arguments of `fake_quantize`. `narrow` says whether the width may be below 3."""

    groups: int
    symmetric: bool
    later: bool
    narrow: bool


class Rounded(NamedTuple):
    """Values that are `low` plus a whole number of `step`s, of which each group has its own."""

    values: Array
    step: Array
    low: Array


def group_size(shape: tuple[int, ...], form: Form) -> int:
    """The values in a group. Any that are left over form further groups."""
    size = math.prod(shape)
    if form.groups > size or (form.later and size % form.groups):
        raise ValueError(
            f"{form.groups} groups cannot be cut from the {size} values of shape {tuple(shape)}. "
            "`groups` is a count, not a size; choose one that divides them."
        )
    return size // form.groups


def round_to_grid(xp: Any, x: Array, bits: Array, form: Form, noise: Array | None) -> Rounded:
    """Rounds a float32 tensor: to the nearest, or at random given uniform `noise` of its shape."""
    size = group_size(x.shape, form)
    groups = _split(xp, x, size)
    noise = None if noise is None else _split(xp, noise, size)
    rounded = (_symmetric if form.symmetric else _asymmetric)(xp, groups, bits, form, noise)
    if form.later and form.narrow:
        few = _few_levels(xp, groups, bits)
        rounded = Rounded(*(xp.where(bits < 3, *both) for both in zip(few, rounded, strict=True)))
    values = rounded.values.reshape(-1)[: math.prod(x.shape)].reshape(x.shape)
    return Rounded(values, rounded.step[:, 0], rounded.low[:, 0])


def _split(xp: Any, x: Array, size: int) -> Array:
    """[groups, size]. A last, partial group repeats its last value, which moves no extreme."""
    flat = x.reshape(-1)
    if missing := -len(flat) % size:
        flat = xp.concatenate([flat, xp.broadcast_to(flat[-1:], (missing,))])
    return flat.reshape(-1, size)


def _symmetric(xp: Any, x: Array, bits: Array, form: Form, noise: Array | None) -> Rounded:
    half = (1 << bits) * 0.5
    peak = xp.clip(xp.amax(xp.abs(x), axis=1, keepdims=True), min=_LEAST_PEAK)
    step, per_step = peak / half, half / peak
    positions = divide(xp, x, step) if form.later else x * per_step
    codes = xp.clip(_round(xp, positions, noise), -half, half - 1)
    values = codes * step if form.later else divide(xp, codes, per_step)
    return Rounded(values, step, xp.zeros_like(step))


def _asymmetric(xp: Any, x: Array, bits: Array, form: Form, noise: Array | None) -> Rounded:
    levels = (1 << bits) * 1.0
    low = xp.amin(x, axis=1, keepdims=True)
    step = (xp.amax(x, axis=1, keepdims=True) - low) / levels
    divisor = xp.where(step == 0, 1, step)
    if form.later:
        low = xp.where(step == 0, low, xp.round(low / divisor) * step)
    codes = xp.clip(_round(xp, divide(xp, x - low, divisor), noise), levels * 0, levels - 1)
    return Rounded(codes * step + low, step, low)


def _few_levels(xp: Any, x: Array, bits: Array) -> Rounded:
    """Ternary at 2 bits, and binary at 1."""
    magnitudes = xp.abs(x)
    kept = (bits < 2) | (magnitudes > _TERNARY_CUT * xp.mean(magnitudes, axis=1, keepdims=True))
    count = xp.clip(xp.sum(kept, axis=1, keepdims=True), min=1)
    step = xp.sum(magnitudes * kept, axis=1, keepdims=True) / count
    return Rounded(xp.sign(x) * kept * step, step, xp.zeros_like(step))


def _round(xp: Any, positions: Array, noise: Array | None) -> Array:
    if noise is None:
        return xp.round(positions)
    return xp.floor(positions) + (noise < positions - xp.floor(positions))


def divide(xp: Any, x: Array, divisor: Array) -> Array:
    """XLA would multiply by the inverse of a divisor that is broadcast, which moves some codes."""
    return x / xp.where(x == 0, 1, divisor)

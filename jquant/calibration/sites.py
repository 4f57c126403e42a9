"""Calibrates the weights that a framework found in a model."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, is_packed
from jquant.calibration.fitting import calibrate
from jquant.calibration.observers import EMPTY_BATCHES, listed_batches
from jquant.config.config import ConfigLike, as_config
from jquant.formats.scheme import Scheme
from jquant.quantizer.tree import Packer, Site, schemes_of
from jquant.tracing.members import Weight
from jquant.utils.progress import showing_progress

# Applies the model to a tuple of arguments, with an array in place of each of some sites' weights.
Model = Callable[[dict[Hashable, jax.Array], tuple], Any]


def calibrate_sites(
    sites: Sequence[Site],
    config: ConfigLike | Packer | None,
    key: jax.Array | None,
    donate: bool,
    model: Model,
    batches: Iterable[Any],
) -> list[QuantArray | None]:
    """As `pack_sites`. The model's arrays are keyed by the sites' identities."""
    if config is None or callable(config):
        raise ValueError("Calibration needs a config to quantize by, such as 'nf4'.")
    todo = [pair for pair in schemes_of(sites, as_config(config)) if not is_packed(pair[0].weight)]
    identities = [site.identity for site, _ in todo]
    listed = [batch if type(batch) is tuple else (batch,) for batch in listed_batches(batches)]
    _refuse_explicit_axes([listed, [site.weight for site, _ in todo]])

    def apply(arrays: Sequence[Any], batch: tuple) -> Any:
        return model(dict(zip(identities, arrays, strict=True)), batch)

    weights, schemes = [_weight(site) for site, _ in todo], [scheme for _, scheme in todo]
    found = calibrate_weights(apply, weights, schemes, listed, key)
    packed = dict(zip(identities, found, strict=True))
    for site, _ in todo if donate else ():
        if isinstance(site.weight, jax.Array):
            site.weight.delete()
    return [packed.get(s.identity, s.weight if is_packed(s.weight) else None) for s in sites]


def calibrate_weights(
    model: Callable[[Sequence[Any], tuple], Any],
    weights: Sequence[Weight],
    schemes: Sequence[Scheme],
    batches: Sequence[tuple],
    key: jax.Array | None = None,
) -> list[QuantArray]:
    """`calibrate`, for a user's batches: they are checked, and may hold settings."""
    fixed = _fixed_leaves(batches)
    _check_shapes(batches := [_with_leaves(batch, dict.fromkeys(fixed)) for batch in batches])

    def apply(arrays: list, batch: tuple) -> Any:
        return model(arrays, _with_leaves(batch, fixed))

    with showing_progress("Calibrating") as progress:
        return calibrate(apply, weights, schemes, batches, key, progress)


def _weight(site: Site) -> Weight:
    if isinstance(site.weight, jax.ShapeDtypeStruct):
        raise ValueError(
            f"{site.name} is only a shape, and calibration needs its values. To get `like` for "
            "jquant.load, leave out calibrate=."
        )
    like = jax.eval_shape(jnp.asarray, site.weight)
    return Weight(site.name, site.kind, like, lambda: site.weight, site.view)


def _refuse_explicit_axes(arrays: Any) -> None:
    for array in jax.tree.leaves(arrays):
        if isinstance(array, jax.Array) and any(spec := jax.typeof(array).sharding.spec):
            raise ValueError(
                f"Calibration cannot follow an array that is split along Explicit mesh axes, as "
                f"{spec} is. Use Auto axes, or calibrate first and shard the result."
            )


def _fixed_leaves(batches: Sequence[tuple]) -> dict[int, Any]:
    """Those such as `train=False`, which are the same in all batches, and must not be traced."""
    leaves = zip(*(_flatten(batch)[0] for batch in batches), strict=False)
    return {
        index: first
        for index, (first, *others) in enumerate(leaves)
        if isinstance(first, int | float | str)
        and all(type(other) is type(first) and other == first for other in others)
    }


def _with_leaves(batch: tuple, changed: Mapping[int, Any]) -> tuple:
    leaves, structure = _flatten(batch)
    return structure.unflatten(changed.get(index, leaf) for index, leaf in enumerate(leaves))


def _flatten(batch: tuple) -> tuple[list, Any]:
    """None holds a fixed leaf's place. A list is a leaf, as its numbers are data."""
    return jax.tree.flatten(batch, is_leaf=lambda node: node is None or isinstance(node, list))


def _check_shapes(batches: Sequence[tuple]) -> None:
    first, *others = (jax.eval_shape(lambda arrays: arrays, batch) for batch in batches)
    if not any(array.size for array in jax.tree.leaves(first)):
        raise ValueError(EMPTY_BATCHES)
    for index, other in enumerate(others, 1):
        if jax.tree.flatten(other) != jax.tree.flatten(first):  # An NNX object equals only itself.
            raise ValueError(
                f"Calibration batch {index} is {other}, but the first is {first}. Give batches of "
                "one shape and type."
            )

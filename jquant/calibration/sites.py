"""Calibrates the weights that a framework found in a model."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jquant.array import QuantArray, is_packed
from jquant.calibration.fitting import calibrate
from jquant.calibration.program import Weight
from jquant.config.config import ConfigLike, as_config
from jquant.progress import showing_progress
from jquant.quantizer.tree import Site, schemes_of

# Applies the model to a tuple of arguments, with an array in place of each of some sites' weights.
Model = Callable[[dict[Hashable, jax.Array], tuple], Any]


def calibrate_sites(
    sites: Sequence[Site],
    config: ConfigLike | None,
    key: jax.Array | None,
    donate: bool,
    model: Model,
    batches: Iterable[Any],
) -> list[QuantArray | None]:
    """As `pack_sites`. The model's arrays are keyed by the sites' identities."""
    if config is None:
        raise ValueError("Calibration needs a config to quantize by, such as 'nf4'.")
    todo = [pair for pair in schemes_of(sites, as_config(config)) if not is_packed(pair[0].weight)]
    identities = [site.identity for site, _ in todo]

    def apply(arrays: list, batch: tuple) -> Any:
        return model(dict(zip(identities, arrays, strict=True)), batch)

    with showing_progress("Calibrating") as progress:
        weights, schemes = [_weight(site) for site, _ in todo], [scheme for _, scheme in todo]
        found = calibrate(apply, weights, schemes, _checked(batches), key, progress)
    packed = dict(zip(identities, found, strict=True))
    for site, _ in todo if donate else ():
        if isinstance(site.weight, jax.Array):
            site.weight.delete()
    return [packed.get(s.identity, s.weight if is_packed(s.weight) else None) for s in sites]


def _weight(site: Site) -> Weight:
    like = jax.eval_shape(jnp.asarray, site.weight)
    return Weight(site.name, site.kind, like, lambda: site.weight, site.view, site.stack)


def _checked(batches: Iterable[Any]) -> list[tuple]:
    if (
        hasattr(batches, "shape")
        or isinstance(batches, str | Mapping)
        or not isinstance(batches, Iterable)
    ):
        raise ValueError(
            f"calibrate= takes a list of batches, not {type(batches).__name__}. A batch is the "
            "model's argument, or a tuple of its arguments."
        )
    listed = [batch if type(batch) is tuple else (batch,) for batch in batches]
    if not listed:
        raise ValueError("calibrate= holds no batch. Give some of the model's real inputs.")
    first, *others = (jax.eval_shape(lambda arrays: arrays, batch) for batch in listed)
    for index, other in enumerate(others, 1):
        if other != first:
            raise ValueError(
                f"Calibration batch {index} is {other}, but the first is {first}. Give batches of "
                "one shape and type."
            )
    return listed

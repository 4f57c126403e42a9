"""Packs a model's parameters by what it does with them, and tells what is left slow or large."""

import json
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jquant.array import is_packed, trees
from jquant.array.ops.matmul import Precision, check_options
from jquant.array.sharding import placement
from jquant.array.views import View
from jquant.calibration.observers import listed_batches
from jquant.calibration.sites import calibrate_sites
from jquant.config.config import ConfigLike, as_config
from jquant.quantizer.tree import Packer, Site, pack_sites
from jquant.tracing.refs import WeightRef
from jquant.transform import sites as choice
from jquant.transform import tracing
from jquant.transform.packed import Options
from jquant.transform.survey import Uses
from jquant.transform.tracing import Packed, Trace
from jquant.utils.errors import FallbackWarning, printable
from jquant.utils.forks import check_not_forked

# Runs a model on a tuple of arguments, given a float array for each of its `Parameter`s.
Model = Callable[[Sequence[Any], tuple], Any]
# A model that leaves more than this share of its matrices float or unfused gets a warning.
_LARGE_SHARE = 0.2
# A table with a value past this is more likely of angles, or a mask, than learned.
_LARGE_VALUE = 32


class Parameter(NamedTuple):
    """A float matrix of a model, or a packed one with its view. Tied ones have the same weight."""

    path: trees.Keys
    weight: Any
    view: View | None = None

    @property
    def like(self) -> jax.ShapeDtypeStruct:
        return tracing.stand_in(self.weight, self.view)


class Request(NamedTuple):
    """What the caller asked for: the arguments that every framework's conversion takes."""

    config: ConfigLike | Packer | None
    example: tuple
    options: Options
    batches: Iterable[Any] | None
    key: jax.Array | None
    donate: bool

    @classmethod
    def of(
        cls,
        config: ConfigLike | Packer | None,
        example: tuple,
        implementation: str,
        precision: Precision,
        batches: Iterable[Any] | None,
        *rest: Any,
    ) -> "Request":
        check_not_forked()
        check_options(implementation, precision)
        if not (config is None or callable(config)):
            config = as_config(config)
        batches = list(batches) if isinstance(batches, Iterator) else batches
        if batches is not None and not example:
            first = next(iter(listed_batches(batches)))
            example = first if type(first) is tuple else (first,)
        return cls(config, example, Options(implementation, precision), batches, *rest)


class Outcome(NamedTuple):
    """What became of a parameter.

    Attributes:
        packed: None if it stays float.
        causes: Of each use that is not fused; or of its staying float, unless the config says so.
    """

    packed: Packed | None
    causes: tuple[str, ...] = ()


def is_matrix(leaf: Any) -> bool:
    """Whether a leaf is a weight that is packed, or could be."""
    is_array = hasattr(leaf, "dtype") and len(getattr(leaf, "shape", ())) >= 2
    return is_array and jnp.issubdtype(leaf.dtype, jnp.floating) and math.prod(leaf.shape) > 0


def survey(
    model: Model, parameters: Sequence[Parameter], example: tuple
) -> tuple[list[Uses], Trace]:
    """How the example call uses each parameter, and that call's trace. Nothing is computed."""
    likes = [parameter.like for parameter in parameters]
    try:
        traced = tracing.trace(lambda arrays: model(arrays, as_data(example)), likes)
    except Exception:  # The model may take some of its arrays for constants, or test their class.
        traced = tracing.trace(lambda arrays: model(arrays, concrete(example)), likes)
    uses = [Uses(like.shape, _split_axes(p)) for p, like in zip(parameters, likes, strict=True)]
    refs = [WeightRef.whole(use, use.shape, a.dtype) for use, a in zip(uses, likes, strict=True)]
    jax.eval_shape(lambda: traced.arrays(refs))
    return uses, traced


def convert(
    model: Model,
    parameters: Sequence[Parameter],
    uses: Sequence[Uses],
    traced: Trace | None,
    request: Request,
    by_name: bool = False,
) -> list[Outcome]:
    """Packs the parameters. With no trace, nothing is known of which uses are fused.

    `by_name` is for Flax's `quantize_model`, which also packs a matrix for its name alone.
    """
    likes = [parameter.like for parameter in parameters]  # Packing may free the floats.
    sites = choice.sites_of(parameters, uses, by_name)
    if not (sites or request.config is None or callable(request.config)):
        _refuse_idle(parameters, uses)
    peaks = {at: _peak(parameters[at], uses[at]) for at in sites}
    found = dict(zip(sites, _pack(model, parameters, sites, request), strict=True))
    packed = {
        at: Packed(trees.dotted(parameters[at].path), q, sites[at].view, request.options)
        for at, q in found.items()
        if q is not None
    }
    for at in (at for at in packed if peaks[at] > _LARGE_VALUE):
        _warn_of_constant(sites[at].name, peaks[at])
    causes = _not_fused(traced, likes, packed) if traced else {}
    for at in set(range(len(parameters))) - set(packed):
        causes[at] = choice.why_float(uses[at], sites.get(at))
    outcomes = [Outcome(packed.get(at), tuple(causes.get(at, ()))) for at in range(len(likes))]
    if not callable(request.config):
        # Flax's conversion is known to leave convolutions, and names the unused weights itself.
        counted = [at for at, use in enumerate(uses) if not by_name or choice.is_dense(use)]
        _warn_of_share([(parameters[at], likes[at].size, outcomes[at].causes) for at in counted])
    return outcomes


def concrete(tree: Any) -> Any:
    """With zeros for each array that is only a shape. For use while tracing."""

    def fill(leaf: Any) -> Any:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return leaf
        zeros = jnp.zeros(leaf.shape, leaf.dtype)
        on_mesh = isinstance(leaf.sharding, jax.NamedSharding)
        return placement.put(zeros, leaf.sharding.mesh, leaf.sharding.spec) if on_mesh else zeros

    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(tree))
    return jax.tree.map(fill, tree) if is_abstract else tree


def as_data(tree: Any) -> Any:
    """As `jit` would trace its arrays. An index that was a constant would look like a layer's."""

    def traced(leaf: Any) -> Any:
        is_array = isinstance(leaf, jax.Array | np.ndarray | np.number)
        is_data = is_array and jnp.issubdtype(leaf.dtype, jnp.number)
        return jax.lax.optimization_barrier(jnp.asarray(leaf)) if is_data else leaf

    return jax.tree.map(traced, concrete(tree), is_leaf=is_packed)


def _split_axes(parameter: Parameter) -> set[int]:
    sharding = None if parameter.view else placement.sharding_of(parameter.weight)
    return {axis for axis, names in enumerate(sharding.spec) if names} if sharding else set()


def _refuse_idle(parameters: Sequence[Parameter], uses: Sequence[Uses]) -> None:
    unused = [
        trees.dotted(p.path) for p, use in zip(parameters, uses, strict=True) if not use.is_used
    ]
    never = f" It never uses {unused!r:.200}." if unused else ""
    raise ValueError(
        f"The model has no matrix to quantize: of the {len(parameters)} among its parameters, the "
        f"example call multiplies by none and looks rows up in none.{never} The model must take "
        "its weights from the parameters that are given, and not from a closure."
    )


def _pack(
    model: Model, parameters: Sequence[Parameter], sites: dict[int, Site], request: Request
) -> list[Any]:
    config, _, _, batches, key, donate = request
    listed = list(sites.values())

    def apply(arrays: dict[Hashable, jax.Array], batch: tuple) -> Any:
        floats = (tracing.decoded(p.weight, p.view) if p.view else p.weight for p in parameters)
        pairs = zip(parameters, floats, strict=True)
        return model([arrays.get(id(p.weight), weight) for p, weight in pairs], batch)

    def pack(weights: list[Any]) -> list[Any]:
        given = [site._replace(weight=w) for site, w in zip(listed, weights, strict=True)]
        return pack_sites(given, config, key, donate)

    if batches is not None:
        return calibrate_sites(listed, config, key, donate, apply, batches)
    weights = [site.weight for site in listed]
    is_abstract = any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in jax.tree.leaves(weights))
    return jax.eval_shape(pack, weights) if is_abstract else pack(weights)


def _not_fused(traced: Trace, likes: Sequence[Any], packed: dict[int, Packed]) -> dict[int, Any]:
    """Follows the trace as a real call will, and notes each weight's causes."""
    causes: dict[int, dict[str, None]] = {at: {} for at in packed}

    def follow(weights: list[Any]) -> Any:
        for at, weight in packed.items():
            weights[at] = weight._replace(q=weights[at]).ref(causes[at].setdefault)
        return traced.arrays(weights)

    jax.eval_shape(follow, [packed[at].q if at in packed else a for at, a in enumerate(likes)])
    return causes


def _peak(parameter: Parameter, use: Uses) -> float:
    """The largest magnitude in a float table that may be a constant; else, or if unknown, 0."""
    path, weight, view = parameter
    is_abstract = isinstance(weight, jax.core.Tracer | jax.ShapeDtypeStruct)
    if view or is_abstract or not choice.is_unnamed_table(path, use):
        return 0
    with jax.ensure_compile_time_eval():
        return max(float(weight.max()), -float(weight.min()))


def _warn_of_constant(name: str, peak: float) -> None:
    rule = json.dumps({"match": name, "scheme": None})
    warnings.warn(
        f"{printable(name)} is packed as a table, but holds a value of size {peak:.3g}. If it is "
        f"a mask, angles or another constant, rounding ruins it: put the rule {rule} first.",
        stacklevel=4,
    )


def _warn_of_share(matrices: Sequence[tuple[Parameter, int, tuple[str, ...]]]) -> None:
    sizes = {id(parameter.weight): size for parameter, size, _ in matrices}
    slow = {id(p.weight): (size, p.path, causes[0]) for p, size, causes in matrices if causes}
    share = sum(sizes[identity] for identity in slow) / max(sum(sizes.values()), 1)
    if share > _LARGE_SHARE:
        largest = sorted(slow.values(), key=lambda each: -each[0])[:3]
        named = "; ".join(f"{trees.dotted(path)} is {cause}" for _, path, cause in largest)
        warnings.warn(
            f"{share:.0%} of the model's matrix weights stay float or are not fused: "
            f"{printable(named)}. jquant.summary lists them all.",
            FallbackWarning,
            stacklevel=4,
        )

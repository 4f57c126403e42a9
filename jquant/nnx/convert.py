"""`quantize_model` for NNX."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
from flax import nnx

from jquant.array import QuantArray, is_packed, trees
from jquant.array.ops.matmul import Precision, check_options
from jquant.calibration.sites import calibrate_sites
from jquant.config.config import ConfigLike
from jquant.nnx import fused
from jquant.nnx.hoisting import hoisting_class
from jquant.nnx.layers import Packed
from jquant.nnx.variables import Converted, Decoded
from jquant.quantizer.tree import Packer, Site, pack_sites, packed_axis_names, site_of
from jquant.transform import contraction
from jquant.utils.forks import check_not_forked

M = TypeVar("M", bound=nnx.Module)
Shape = tuple[int, ...]


class _Use(NamedTuple):
    """A layer's hold on a variable. The view is the one that the layer can be fused with."""

    layer: nnx.Module
    name: str
    variable: nnx.Variable
    site: Site
    view: contraction.View | None


def quantize_model(
    model: M,
    config: ConfigLike | Packer | None,
    *,
    implementation: str = "auto",
    precision: Precision = "exact",
    calibrate: Iterable[Any] | None = None,
    key: jax.Array | None = None,
    donate: bool = False,
) -> M:
    """Quantizes an NNX model that was written with float layers.

    `Linear`, `LinearGeneral`, `Einsum`, attention and `Embed` use the fused kernels. Any other
    layer gets its weight decoded as it reads it, and `jquant.summary` says so.

    Args:
        model: An `nnx.Module`. Weights that are packed already are kept.
        config: A `QuantConfig`, a scheme, a dict, a path, or the result of `training.moq_grids`.
            None packs nothing more.
        implementation, precision: As in `jquant.matmul`, for every fused layer.
        calibrate: Batches of real inputs, to which the weights are fitted. Each is the model's
            argument, or a tuple of its arguments.
        key: Seeds stochastic rounding; by default the layers' names alone do.
        donate: Frees the float weights that are packed, which leaves `model` unusable.

    Returns:
        A copy of the model, whose packed weights are `jquant.nnx.Packed` variables.

    Example:
        >>> from flax import nnx
        >>> model = jquant.nnx.quantize_model(nnx.Linear(64, 64, rngs=nnx.Rngs(0)), "int8")
        >>> model.kernel.get_value()
        QuantArray(int8-g32-sym, float32[64, 64])
        >>> model(jnp.ones((2, 64))).shape
        (2, 64)
    """
    if not isinstance(model, nnx.Module):
        raise ValueError(
            f"Expected an nnx.Module, not {type(model).__name__}. For linen, use "
            "jquant.linen.quantize_model; for a tree of parameters, jquant.quantize_tree."
        )
    check_not_forked()
    check_options(implementation, precision)
    model = nnx.clone(model, graph=True)
    uses = list(_uses(model))
    sites = [use.site for use in uses]
    if calibrate is None:
        packed = pack_sites(sites, config, key, donate)
    else:
        packed = calibrate_sites(sites, config, key, donate, _runner(model), calibrate)
    variables: dict[int, Converted] = {}
    for use, q in zip(uses, packed, strict=True):
        # A Quant layer's own variable stays as it is.
        if q is None or type(use.variable) is Packed:
            continue
        tied = [other for other in uses if other.variable is use.variable]
        setattr(use.layer, use.name, variables.setdefault(id(use.variable), _variable(tied, q)))
        if use.view is not None:
            _fuse(use.layer, implementation, precision)
    if any(variable.stack_shape for variable in variables.values()):
        object.__setattr__(model, "__class__", hoisting_class(type(model)))
    return model


def _runner(model: nnx.Module) -> Callable[..., Any]:
    graph, state = nnx.split(model, graph=True)

    def run(arrays: Mapping[Any, jax.Array], batch: tuple) -> Any:
        given: Any = nnx.merge(
            graph, jax.tree.map(lambda w: arrays.get(id(w), w), state), copy=True
        )
        return given(*batch)

    return run


def _fuse(layer: Any, implementation: str, precision: Precision) -> None:
    object.__setattr__(layer, "__class__", fused.fused_class(layer))
    layer.implementation, layer.precision = implementation, precision


def _variable(uses: list[_Use], q: QuantArray) -> Converted:
    *_, variable, site, _ = max(uses, key=lambda use: use.site.kind == "embedding")
    inner = q.shape[len(site.stack) :]
    suited = all(u.view and contraction.suits(u.view, inner, q.spec.transposed) for u in uses)
    metadata = variable.get_metadata() | {"layer_shape": site.view.shape, "packed_rank": len(inner)}
    if isinstance(names := metadata.get("out_sharding"), tuple) and not is_packed(site.weight):
        metadata["out_sharding"] = packed_axis_names(site, names)
    cls: Any = Converted if suited else Decoded
    return cls.from_metadata(q, metadata)


def _uses(model: nnx.Module) -> Iterator[_Use]:
    layers = [(path, node) for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module)]
    stacks = {path: _stack(layer) for path, layer in layers if fused.geometry(layer)}
    for path, layer in layers:
        for name, variable in vars(layer).items():
            if isinstance(variable, nnx.Param | Packed) and hasattr(variable, "shape"):
                yield from _use((*path, name), layer, variable, stacks)


def _use(
    path: trees.Keys, layer: nnx.Module, variable: nnx.Variable, stacks: dict[trees.Keys, Shape]
) -> Iterator[_Use]:
    weight, known, view = variable.get_raw_value(), fused.geometry(layer), None
    if known and known[0] == path[-1]:
        stack, shape = stacks[path[:-1]], known[1]
        view = contraction.view_of(shape, known[2])
    else:
        stack = _common(_stack_around(path, stacks), variable.shape)
        shape = variable.shape[len(stack) :]
    convolution = isinstance(layer, nnx.Conv | nnx.ConvTranspose)
    if site := site_of(path, weight, shape, tuple(range(len(stack))), view, convolution):
        yield _Use(layer, path[-1], variable, site, view if fused.fused_class(layer) else None)


def _stack(layer: Any) -> Shape:
    """The axes that `vmap` or `scan` put in front of a known layer's weight."""
    name, shape, _ = fused.geometry(layer)  # type: ignore[misc]
    weight = getattr(layer, name)
    if weight.shape[-len(shape) :] != shape:
        raise ValueError(
            f"A {type(layer).__name__} of shape {shape} has a {name} of shape {weight.shape}. In "
            "NNX, layers must be stacked along leading axes."
        )
    return weight.shape[: -len(shape)]


def _stack_around(path: trees.Keys, stacks: dict[trees.Keys, Shape]) -> Shape:
    """A custom layer does not say which axes are a stack. Its nearest known relatives do."""
    for depth in reversed(range(len(path))):
        if near := [stack for other, stack in stacks.items() if other[:depth] == path[:depth]]:
            return _common(*near)
    return ()


def _common(*shapes: Shape) -> Shape:
    shared = itertools.takewhile(lambda sizes: len(set(sizes)) == 1, zip(*shapes, strict=False))
    return tuple(sizes[0] for sizes in shared)

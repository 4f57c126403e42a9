"""Traces a linen model, to learn how it uses each parameter."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import struct, traverse_util

from jquant.array import is_packed, trees
from jquant.array.views import View
from jquant.linen.intercept import Box, interceptor
from jquant.transform import contraction


@dataclasses.dataclass(eq=False)
class Use:
    """What the trace saw of one parameter.

    Attributes:
        like: The parameter as the model declares it, without its values.
        stack: Its axes that `scan` or `vmap` took away, or None if no layer used it.
        views: What each known layer needs, to be fused. None stands for any other reader.
    """

    like: Any
    stack: tuple[int, ...] | None = None
    views: list[View | None] = dataclasses.field(default_factory=list)
    convolution: bool = False


@struct.dataclass
class _Probe(Box):
    value: Any
    use: Use = struct.field(pytree_node=False)
    # The parameter's axes that are left.
    axes: tuple[int, ...] = struct.field(pytree_node=False)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.value.shape

    @property
    def dtype(self) -> Any:
        return self.value.dtype

    def unbox(self) -> Any:
        return self._read(None)

    def einsum(self, equation: str, x: jax.Array, dtype: Any) -> jax.Array:
        kernel = self._read(contraction.view_of(self.shape, equation))
        return jnp.einsum(equation, x, kernel).astype(dtype)

    def embed(self, ids: jax.Array, dtype: Any) -> jax.Array:
        table = self._read(contraction.view_of(self.shape, contraction.ATTEND))
        return table[ids].astype(dtype or self.dtype)

    def seen_in_convolution(self) -> None:
        self.use.convolution = True

    def remove_axis(self, index: int, params: dict[Any, Any]) -> "_Probe":
        return dataclasses.replace(self, axes=tuple(a for a in self.axes if a != self.axes[index]))

    def _read(self, view: View | None) -> Any:
        stack = tuple(axis for axis in range(self.use.like.ndim) if axis not in self.axes)
        self.use.stack = max(stack, self.use.stack or (), key=len)
        self.use.views.append(view)
        return self.value


def flat_params(variables: Mapping[str, Any]) -> dict[trees.Keys, Any]:
    if not isinstance(variables, Mapping) or "params" not in variables:
        raise ValueError("The variables have no 'params'. Pass {'params': params}, as to `apply`.")
    return traverse_util.flatten_dict(variables["params"])


def bare(leaf: Any) -> Any:
    """A parameter without its partitioning, and with no constraint applied."""
    return leaf.value if isinstance(leaf, nn.Partitioned) else leaf


def survey(
    module: nn.Module, variables: Mapping[str, Any], args: tuple, kwargs: dict[str, Any]
) -> dict[trees.Keys, Use]:
    """The use of each parameter that has two or more axes. Nothing is computed."""
    params = flat_params(variables)
    likes = {path: bare(leaf) for path, leaf in params.items()}
    if any(map(is_packed, likes.values())):
        declared = _declared(module, args, kwargs)
        likes |= {path: bare(declared[path]) for path in declared if is_packed(likes.get(path))}
    uses = {
        path: Use(jax.eval_shape(lambda like: like, like))
        for path, like in likes.items()
        if getattr(like, "ndim", 0) >= 2
    }

    def run(values: list[Any]) -> None:
        probes = {
            path: _Probe(value, use, tuple(range(value.ndim)))
            for (path, use), value in zip(uses.items(), values, strict=True)
        }
        probed = {**variables, "params": traverse_util.unflatten_dict(params | probes)}
        with nn.intercept_methods(interceptor):
            module.apply(probed, *_concrete(args), **trial_options(kwargs))

    jax.eval_shape(run, [use.like for use in uses.values()])
    return uses


def trial_options(kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords with which any model's `apply` runs, whatever state or randomness it needs."""
    return {"rngs": jax.random.key(0), "mutable": nn.DenyList("params"), **kwargs}


def _declared(module: nn.Module, args: tuple, kwargs: dict[str, Any]) -> dict[trees.Keys, Any]:
    """The parameters that `init` would make. A packed kernel does not record its float shape."""
    options = {key: value for key, value in kwargs.items() if key not in ("rngs", "mutable")}

    def initialize() -> Any:
        rngs = kwargs.get("rngs") if isinstance(kwargs.get("rngs"), Mapping) else None
        keys = {"params": jax.random.key(0), **(rngs or {})}
        return module.init(keys, *_concrete(args), **options)

    return flat_params(jax.eval_shape(initialize))


def _concrete(args: tuple) -> tuple:
    def fill(arg: Any) -> Any:
        return jnp.zeros(arg.shape, arg.dtype) if isinstance(arg, jax.ShapeDtypeStruct) else arg

    return jax.tree.map(fill, args)

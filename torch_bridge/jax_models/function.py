"""`to_function`: a torch module as a pure JAX function of its parameters."""

import functools
import warnings
from collections import UserDict
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from torch import Tensor, fx, nn
from torch.export import ExportedProgram
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from jquant.array import is_packed
from jquant.array.views import View
from jquant.params import report
from jquant.utils.errors import briefly
from torch_bridge.arrays import to_numpy
from torch_bridge.conversion import packed_weights
from torch_bridge.jax_arrays import to_jax
from torch_bridge.jax_models import exporting, graph
from torch_bridge.packed import Packed
from torch_bridge.tensor import QuantTensor

Params = Mapping[str, Any]
# A graph is small, but a server may meet any number of shapes.
_PROGRAMS_KEPT = 16


def to_function(
    module: nn.Module, *example_args: Any, **example_kwargs: Any
) -> tuple[Callable[..., Any], dict[str, Any]]:
    """Turns a torch module, float or packed, into a pure JAX function and its parameters.

    Packed layers stay packed, and run on jquant's kernels. The function computes what the module
    does in evaluation mode. It takes other shapes than the example's, and traces the module for
    each, so put it under `jax.jit`.

    Args:
        module: Any that `torch.export` can trace, so no TorchScript. It stays as it is, but shares
            its memory with the parameters, so do not change its weights in place afterwards.
        *example_args: The arguments of one call, as tensors or arrays, which is traced and not run.
        **example_kwargs: Its keywords. Those that hold no arrays become the function's defaults.

    Returns:
        `(fn, params)`. `fn(params, *args, **kwargs)` gives arrays, in tuples and dicts. `params` is
        a flat dict under the float model's `state_dict` names, with a tied weight once.

    Examples:
        >>> layer = torch_bridge.quantize_model(torch.nn.Linear(64, 16), "int8")
        >>> fn, params = torch_bridge.to_function(layer, torch.ones(2, 64))
        >>> params["weight"]
        QuantArray(int8-g32-sym, float32[16, 64])
        >>> jax.jit(fn)(params, jnp.ones((5, 64))).shape
        (5, 16)
    """
    if not isinstance(module, nn.Module):
        raise ValueError(
            f"Expected a torch.nn.Module, not a {type(module).__name__}. To convert a method or a "
            "function, call it in the `forward` of a module that holds its weights."
        )
    weights = weights_of(module)
    params = {name: _parameter(name, weight) for name, weight in to_jax(weights).items()}
    example = _Call.of(example_args, example_kwargs)[0]
    order = in_order_of((example_args, example_kwargs), example.structure.unflatten(example.leaves))
    defaults = {key: value for key, value in example_kwargs.items() if not _Call.of([value], {})[1]}
    parts = (_parts(weight) for weight in weights.values())
    twin = exporting.twin_of(module, [part for each in parts for part in each])
    program_for = functools.lru_cache(_PROGRAMS_KEPT)(
        functools.partial(_program, twin, example, order)
    )
    program_for(example)
    shapes = {name: _shape(weight) for name, weight in params.items()}

    def fn(params: Params, /, *args: Any, **kwargs: Any) -> Any:
        _check_params(params, shapes)
        call, arrays = _Call.of(args, defaults | kwargs)
        if len(args) <= len(example_args):
            _warn_of_missing(example_kwargs.keys() - defaults.keys() - kwargs.keys())
        return program_for(call).run(params, arrays)

    fn._rows = report.rows(params)  # type: ignore[attr-defined]
    return fn, params


def _warn_of_missing(keywords: set[str]) -> None:
    """A forgotten mask gives wrong answers that look right."""
    if keywords:
        warnings.warn(
            f"The example had {', '.join(sorted(keywords))}, and this call does not. Arrays are "
            "not kept as defaults: pass them, or None if the module is to run without.",
            stacklevel=3,
        )


def in_order_of(example: Any, value: Any) -> Any:
    """JAX sorts the keys of dicts, but a module may count on the order they were written in."""
    if type(value) is dict and isinstance(example, dict):
        keys = (key for key in example | value if key in value)
        return {key: in_order_of(example.get(key), value[key]) for key in keys}
    if isinstance(value, tuple | list) and isinstance(example, tuple | list) and example:
        # A list may be longer than the example's, whose last item then stands for the rest.
        items = (in_order_of(example[min(i, len(example) - 1)], x) for i, x in enumerate(value))
        return getattr(type(value), "_make", type(value))(items)
    return value


def weights_of(module: nn.Module) -> dict[str, Tensor]:
    """What the float model's `state_dict` holds, with a tied weight under its first name."""
    found: dict[int, tuple[str, Tensor]] = {}
    for name, weight in packed_weights(module).items():
        found.setdefault(id(weight.packed), (name, weight))  # type: ignore[attr-defined]
    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        path, _, leaf = name.rpartition(".")
        owner = module.get_submodule(path)
        if not isinstance(owner, Packed) and leaf not in owner._non_persistent_buffers_set:
            found.setdefault(id(tensor), (name, tensor))
    return dict(found.values())


class _Call(NamedTuple):
    """All of a call that a trace depends on. Each leaf is a shape and type, or else a setting."""

    structure: Any
    paths: tuple[Any, ...]
    leaves: tuple[Any, ...]
    kinds: tuple[type, ...]  # Since 1 == 1.0 == True.

    @classmethod
    def of(cls, args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple["_Call", list[Any]]:
        """The call, and its arrays."""
        pairs, structure = jax.tree.flatten_with_path((tuple(args), dict(kwargs)))
        given = [to_numpy(leaf) if isinstance(leaf, Tensor) else leaf for _, leaf in pairs]
        if any(isinstance(leaf, UserDict) for leaf in given):
            raise ValueError(
                "JAX cannot look inside a UserDict, such as a tokenizer's result. Unpack it: "
                "`to_function(module, **inputs)`, and then `fn(params, **inputs)`."
            )
        for (path, _), leaf in zip(pairs, given, strict=True):
            graph.check_fits(f"The argument {jax.tree_util.keystr(path[1:])}", leaf)
        leaves = tuple(_like(leaf) if _is_array(leaf) else leaf for leaf in given)
        call = cls(structure, tuple(path for path, _ in pairs), leaves, tuple(map(type, leaves)))
        return call, list(filter(_is_array, given))

    @property
    def likes(self) -> dict[Any, jax.ShapeDtypeStruct]:
        pairs = zip(self.paths, self.leaves, strict=True)
        return {path: leaf for path, leaf in pairs if _is_array(leaf)}

    def arguments(self, tensors: Sequence[Tensor]) -> tuple[tuple, dict[str, Any]]:
        given = iter(tensors)
        return self.structure.unflatten(next(given) if _is_array(x) else x for x in self.leaves)

    def sizes(self, example: "_Call") -> list[list[int]]:
        """The example's sizes stand for symbolic ones. torch would take a size of 1 for fixed."""
        known: dict[Any, int] = {}
        for path, like in self.likes.items():
            known |= zip(like.shape, example.likes.get(path, like).shape, strict=False)
        numbers = {n: size for n, size in known.items() if isinstance(size, int) and size > 1}
        shapes = (like.shape for like in self.likes.values())
        return [[n if isinstance(n, int) else numbers.get(n, 2) for n in shape] for shape in shapes]


class _Program(NamedTuple):
    """A graph. Each of its first inputs is given by a function of the parameters."""

    module: fx.GraphModule
    ranges: Mapping[Any, Any]
    readers: list[Callable[[Params], Any]]
    structure: Any

    def run(self, params: Params, arrays: Sequence[Any]) -> Any:
        inputs = [*(read(params) for read in self.readers), *map(jnp.asarray, arrays)]
        graph.check_sizes(self.module, self.ranges, inputs)
        results = graph.run(self.module, inputs)
        return self.structure.unflatten(results[len(results) - self.structure.num_leaves :])


def _program(twin: nn.Module, example: _Call, order: Any, call: _Call) -> _Program:
    def arguments(tensors: Sequence[Tensor]) -> Any:
        return in_order_of(order, call.arguments(tensors))

    try:
        likes = list(call.likes.values())
        exported, structure = exporting.export(twin, arguments, likes, call.sizes(example))
    except GuardOnDataDependentSymNode as error:
        raise ValueError(
            f"The {type(twin).__name__}'s Python code reads the values of tensors, so it cannot be "
            "traced; the error above shows where. Branch with torch.where. If the value is a flag, "
            "give it to to_function as a keyword, and not to the function under jit."
        ) from error
    except (AttributeError, TypeError) as error:  # The module's own, if it is given other types.
        error.add_note(_how_called(twin, call))
        raise
    graph.check_supported(exported.graph_module)
    _warn_of_changes(exported)
    readers = _readers(twin, exported)
    return _Program(exported.graph_module, exported.range_constraints, readers, structure)


def _how_called(twin: nn.Module, call: _Call) -> str:
    args, kwargs = call.structure.unflatten(call.leaves)
    given = [*map(briefly, args), *(f"{key}={briefly(value)}" for key, value in kwargs.items())]
    return (
        f"The {type(twin).__name__} was called with {', '.join(given) or 'nothing'}. Give its "
        "arguments one by one, or a dict's with **, and each tensor as a tensor or an array."
    )


def _readers(twin: nn.Module, exported: ExportedProgram) -> list[Callable[[Params], Any]]:
    weights = weights_of(twin).items()
    by_part = {id(part): (name, weight) for name, weight in weights for part in _parts(weight)}
    tensors = dict(exported.state_dict) | exported.constants
    tensors |= twin.named_buffers("module", remove_duplicate=False)
    tensors |= twin.named_parameters("module", remove_duplicate=False)

    def reader(tensor: Any) -> Callable[[Params], Any]:
        if id(tensor) not in by_part:
            graph.check_fits("A constant of the module", to_numpy(tensor))
            return lambda params: graph.typed(to_numpy(tensor), tensor)
        name, weight = by_part[id(tensor)]
        if not isinstance(weight, QuantTensor):
            return lambda params: graph.typed(_floats(name, params[name]), weight)
        return lambda params: _in_by_out(params[name], weight.packed)

    specs = exported.graph_signature.input_specs
    return [reader(tensors[spec.target]) for spec in specs if spec.target is not None]


def _parameter(name: str, weight: Any) -> Any:
    graph.check_fits(name, weight)
    return weight if is_packed(weight) else jnp.asarray(weight)


def _floats(name: str, weight: Any) -> Any:
    if is_packed(weight):
        raise ValueError(
            f"{name} is packed, but was float in the module. Use the function that "
            "jquant.quantize_function(fn, params, None, *example_args) returns."
        )
    return weight


def _in_by_out(weight: Any, packed: Packed) -> Any:
    if is_packed(weight):
        return weight.T if packed.spec.transposed else weight
    matrices = weight.reshape(*weight.shape[: packed.codes.ndim - 1], -1)  # Of a kernel, too.
    return matrices.mT if packed.spec.transposed else matrices


def _parts(weight: Tensor) -> list[Tensor]:
    return weight.packed.parts() if isinstance(weight, QuantTensor) else [weight]


def _check_params(params: Params, shapes: Mapping[str, tuple[int, ...]]) -> None:
    if not isinstance(params, Mapping):
        raise ValueError(f"The function takes its parameters first, not {briefly(params)}.")
    for name in sorted(shapes.keys() | params.keys()):
        found, needed = _shape(params.get(name)), shapes.get(name, "missing")
        if found != needed:
            raise ValueError(
                f"{name} is {found} in the parameters, but {needed} in the module. Give the "
                "function those that to_function returned with it."
            )


def _shape(weight: Any) -> Any:
    return View.of(weight).shape if is_packed(weight) else getattr(weight, "shape", "missing")


def _warn_of_changes(exported: ExportedProgram) -> None:
    for spec in exported.graph_signature.output_specs:
        if spec.kind.name in ("BUFFER_MUTATION", "PARAMETER_MUTATION"):  # Older torch lacks one.
            name = str(spec.target).removeprefix("module.")
            warnings.warn(
                f"The module changes {name} as it runs. The function is pure, so each call starts "
                "from the same value.",
                stacklevel=4,
            )


def _is_array(leaf: Any) -> bool:
    return isinstance(leaf, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _like(array: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(array.shape, jax.dtypes.canonicalize_dtype(array.dtype))

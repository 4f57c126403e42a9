"""The one array type."""

import dataclasses
import math
import operator
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jquant.formats.layout import padded_size
from jquant.formats.scheme import Scheme, grid_shape
from jquant.formats.spec import FLOAT_DTYPES, INPUT_PARTS, PART_DTYPES, PARTS, Spec
from jquant.formats.split_checks import check_split


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class QuantArray:
    """A weight held as packed codes and scales. A pytree; `jquant.quantize` builds one.

    Its public face is `shape`, `dtype`, `scheme`, `nbytes`, `ndim`, `size`, `T`, `astype` and
    `x @ q`. The fields are private (see `jquant.formats.spec`), and hold to this:

    - Every leaf has the same leading axes, the stack. They may be mapped, scanned and stacked.
    - `codes` is uint32 [..., in / 32, out * bits], padded, and each grid [..., in tiles, out
      tiles]. That is so even if the weight is transposed.
    - An `adapter` is two float factors, [..., in, rank] and [..., rank, out], whose product is
      added to the weight. It is no part of a file.
    - JAX rebuilds the class around placeholders, so nothing is checked until an op's `check`.
    """

    spec: Spec
    codes: jax.Array
    scale: jax.Array
    outer_scale: jax.Array | None = None
    zero: jax.Array | None = None
    offset: jax.Array | None = None
    outer_offset: jax.Array | None = None
    order: jax.Array | None = None
    input_shift: jax.Array | None = None
    input_scale: jax.Array | None = None
    input_peak: jax.Array | None = None
    output_shift: jax.Array | None = None
    adapter: tuple[jax.Array, jax.Array] | None = None

    __rmatmul__: ClassVar[Callable[["QuantArray", ArrayLike], jax.Array]]  # Set by `ops.matmul`.
    __array_ufunc__ = None  # Makes NumPy hand `x @ q` to `__rmatmul__`.

    @property
    def scheme(self) -> Scheme:
        """The format of the codes, and the tile of weights that share a scale."""
        return self.spec.scheme

    @property
    def dtype(self) -> np.dtype:
        """The float type that the weight decodes to."""
        return self.spec.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the float weight, without the padding that the codes have in memory."""
        matrix = matrix_size(self)
        return (*self.codes.shape[:-2], *(matrix[::-1] if self.spec.transposed else matrix))

    @property
    def ndim(self) -> int:
        """The number of axes: two, and one more for each axis of a stack."""
        return len(self.codes.shape)

    @property
    def size(self) -> int:
        """The number of weights."""
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the codes and scales take in memory."""
        return sum(math.prod(part.shape) * part.dtype.itemsize for part in parts(self).values())

    @property
    def T(self) -> "QuantArray":  # noqa: N802
        """The weight with its last two axes swapped. No data moves."""
        return with_spec(self, transposed=not self.spec.transposed, origin=None)

    def astype(self, dtype: DTypeLike) -> "QuantArray":
        """Changes the float type that the weight decodes to. No data moves.

        Args:
            dtype: float32, bfloat16 or float16.

        Returns:
            A weight with the same codes and scales.
        """
        return with_spec(self, dtype=float_dtype(dtype))

    def __array__(self, *args: object, **kwargs: object) -> np.ndarray:
        raise ValueError(
            f"{self!r} was used as a float array. Hold it in a Quant layer, multiply with "
            "jquant.matmul, or decode it with jquant.dequantize."
        )

    def __repr__(self) -> str:
        if len(getattr(self.codes, "shape", ())) < 2:
            return f"QuantArray({self.scheme}, codes={self.codes!r})"
        return f"QuantArray({self.scheme}, {self.dtype}{list(self.shape)})"


def is_packed(node: object) -> bool:
    return isinstance(node, QuantArray)


def has_packed(tree: Any) -> bool:
    return any(map(is_packed, jax.tree.leaves(tree, is_leaf=is_packed)))


def parts(q: QuantArray) -> dict[str, jax.Array]:
    """The arrays that the weight has, by name."""
    return {name: part for name in PARTS if (part := getattr(q, name)) is not None}


def input_parts(q: QuantArray) -> dict[str, jax.Array]:
    return {name: part for name in INPUT_PARTS if (part := getattr(q, name)) is not None}


def has_inputs(q: QuantArray) -> bool:
    """Whether anything but a permutation happens to the inputs of a product."""
    return q.spec.activations is not None or bool(input_parts(q))


def without_inputs(q: QuantArray) -> QuantArray:
    """The weight as it is stored, for inputs that have been through its inputs part."""
    parts: dict[str, Any] = dict.fromkeys(INPUT_PARTS)
    return dataclasses.replace(q, spec=q.spec._replace(activations=None), **parts)


def matrix_size(q: QuantArray) -> tuple[int, int]:
    """The number of inputs (the grouped axis) and of outputs."""
    inputs, outputs = padded_size(q.codes.shape, q.scheme.bits)
    return inputs - q.spec.padding[0], outputs - q.spec.padding[1]


def with_spec(q: QuantArray, **changes: Any) -> QuantArray:
    return dataclasses.replace(q, spec=q.spec._replace(**changes))


def float_dtype(dtype: DTypeLike) -> np.dtype:
    if np.dtype(dtype) not in FLOAT_DTYPES:
        raise ValueError(
            f"jquant computes in float32, bfloat16 or float16, not {np.dtype(dtype)}. "
            "Convert with astype."
        )
    return np.dtype(dtype)


def check(q: QuantArray) -> None:
    """Raises unless `q` is a QuantArray whose leaves still fit together."""
    if not is_packed(q):
        raise ValueError(
            f"Expected a QuantArray, not {type(q).__name__}. Pack it with jquant.quantize."
        )
    for name, part in parts(q).items():
        if part.dtype not in PART_DTYPES[name]:
            raise ValueError(
                f"The {name} of a QuantArray became {part.dtype}: a cast of the whole tree has "
                "damaged it. Load it again, and cast with jax.tree.map(..., "
                "is_leaf=lambda x: isinstance(x, jquant.QuantArray))."
            )
        if name not in ("codes", "order") and not _fits(q, name):
            raise ValueError(
                f"The codes {q.codes.shape} and the {name} {part.shape} of a {q.scheme} weight "
                "do not fit together. Stack and map it along leading axes only."
            )
    check_split(q)


def refuse_adapter(q: QuantArray) -> None:
    if q.adapter is not None:
        raise ValueError(
            f"{q!r} has an adapter. Save adapters on their own, or fold them in with "
            "jquant.training.merge_adapters."
        )


def _fits(q: QuantArray, grid: str) -> bool:
    if q.spec.shards is not None:
        return True  # Each shard is checked on its device.
    if q.ndim < 2 or min(size := matrix_size(q)) < 1:
        return False
    return getattr(q, grid).shape == (*q.codes.shape[:-2], *grid_shape(q.spec.tile(grid), *size))


_leaves = operator.attrgetter(*PARTS, "adapter")


def _flatten(q: QuantArray) -> tuple[tuple[Any, ...], Spec]:
    return _leaves(q), q.spec


def _flatten_with_keys(q: QuantArray) -> tuple[list[tuple[Any, Any]], Spec]:
    # Orbax stores leaves by their keys and nothing else. With the scheme and the layout in a key,
    # restoring into another kind of weight is an error.
    how = q.spec.activations.to_dict() if q.spec.activations else {}
    words = "codes", q.scheme, q.spec.layout, *(f"{key}={value}" for key, value in how.items())
    names = ":".join(map(str, words)), *PARTS[1:], "adapter"
    return list(zip(map(jax.tree_util.GetAttrKey, names), _flatten(q)[0], strict=True)), q.spec


jax.tree_util.register_pytree_with_keys(
    QuantArray, _flatten_with_keys, lambda spec, leaves: QuantArray(spec, *leaves), _flatten
)

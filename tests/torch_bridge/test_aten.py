"""Each entry of the table of operators, against torch's own."""

import functools
import math

import jax
import numpy as np
import pytest
import torch
import transformers.integrations.moe  # noqa: F401  It defines an operator.

from torch_bridge.arrays import to_numpy
from torch_bridge.jax_models import graph
from torch_bridge.jax_models.aten import OPS, name_of

GENERATOR = torch.Generator().manual_seed(0)


def normal(*shape):
    return torch.randn(shape, generator=GENERATOR)


X, Y, CUBE, IMAGE, VIDEO = (
    normal(3, 4),
    normal(4),
    normal(2, 3, 4),
    normal(2, 4, 7, 6),
    normal(1, 2, 5, 4, 6),
)
UNIT, ODD = X.sigmoid(), torch.tensor([math.nan, math.inf, -math.inf, 0.5, 1.5, -2.5, 0])
N, M = torch.tensor([[7, -7, 0, 5], [-3, 8, 8, 1], [2, 2, -9, 4]]), torch.tensor([2, -3, 4, 5])
IDS, ORDER, MASK = torch.tensor([[2, 0, 2], [1, 1, 0]]), torch.tensor([[3, 0], [1, 2]]), N > 1
BAGS = X, torch.tensor([2, 0, 1, 1, 2]), torch.tensor([0, 2, 2, 5]), False
Q, K, V = normal(2, 4, 3, 8), normal(2, 4, 4, 8), normal(2, 4, 4, 5)
GROUPED = normal(5, 4), normal(3, 4, 8), torch.tensor([2, 2, 5], dtype=torch.int32)
COMPLEX = torch.complex(X, UNIT)


def both(names):
    return " ".join(f"{name}.Tensor" for name in names.split()), names.replace(
        " ", ".Scalar "
    ) + ".Scalar"


ARITHMETIC, BITS = (
    both("add sub mul div fmod remainder eq ne ge gt le lt"),
    both("bitwise_and bitwise_or bitwise_xor __lshift__ __rshift__"),
)

# The operators, and the arguments of each call. A last dict holds keywords.
CASES = {
    "abs acos asin asinh atan atanh cos cosh erf exp exp2 expm1 log log10 log1p log2": [(UNIT,)],
    "reciprocal rsqrt sigmoid sin sinh sqrt tan tanh acosh": [(UNIT + 1,), (N.abs() + 1,)],
    "ceil floor round trunc isinf isnan neg sign relu": [(ODD,), (N,)],
    "round.decimals": [(9 * X, {"decimals": 1}), (90 * X, {"decimals": -1})],
    "bitwise_not logical_not": [(N,), (MASK,)],
    "atan2 maximum minimum logical_and logical_or logical_xor": [(X, Y), (N, Y)],
    ARITHMETIC[0]: [(N, M), (X, M), (X.bfloat16(), torch.tensor(0.3))],
    ARITHMETIC[1]: [(N, 2), (N, 2.5)],
    "mul.Scalar div.Scalar": [(X, 2**40), (X, 2**63 - 1)],
    "add.Tensor sub.Tensor": [(X, Y, {"alpha": 3}), (X, 1)],
    BITS[0]: [(N, M.abs())],
    BITS[1]: [(N, 3)],
    "div.Tensor_mode": [
        (a, M, {"rounding_mode": m}) for a in (N, 9 * X) for m in ("floor", "trunc", None)
    ],
    "div.Scalar_mode": [(N, 2, {"rounding_mode": "trunc"})],
    "pow.Tensor_Tensor": [(UNIT, Y), (N, M.abs())],
    "pow.Tensor_Scalar": [(X, 3.0), (UNIT, -0.5), (M, -2.0)],
    "pow.Scalar": [(2, X), (2, M.abs())],
    "gelu": [(3 * X,), (3 * X, {"approximate": "tanh"})],
    "elu": [(X,), (X, 2, 3, 0.5)],
    "leaky_relu": [(X,), (X, 0.2)],
    "hardtanh clamp": [(X, -0.5, 0.1)],
    "clamp": [(N, None, 2), (N, 0.5), (N, 0, 2**63 - 1)],
    "clamp.Tensor": [(X, Y, None), (X, Y, UNIT)],
    "where.self": [(MASK, X, M), (MASK, MASK, ~MASK)],
    "native_dropout": [(X, 0.5, False)],
    "polar": [(UNIT, X)],
    "view_as_complex": [(normal(3, 2),)],
    "view_as_real": [(COMPLEX,)],
    "alias clone sym_numel": [(X,)],
    "_to_copy": [(9 * X, {"dtype": t}) for t in (torch.int64, torch.bool, torch.bfloat16)],
    "copy": [(X, M)],
    "view": [(CUBE, [-1, 6])],
    "view.dtype": [(X, torch.int32), (X, torch.uint8)],
    "unfold": [(CUBE, -1, 2, 2), (CUBE, 1, 2, 1)],
    "permute": [(CUBE, [-1, 0, 1])],
    "expand": [(X[:, None], [2, -1, 5, 4])],
    "unsqueeze squeeze.dim sym_size.int": [(X[:, None], 1), (X, -1)],
    "squeeze.dims flip": [(X[:, None], [1, -1])],
    "repeat": [(X, [2, 1, 3])],
    "diagonal": [(CUBE,), (CUBE, -1, 2, 0)],
    "cat": [([X, N], -1), ([torch.empty(0), X, X],)],
    "split_with_sizes": [(CUBE, [1, 0, 3], -1)],
    "select.int": [(CUBE, -2, -1)],
    "slice.Tensor": [(CUBE,), (CUBE, 2, -3, 2**63 - 1, 2), (CUBE, 1, 5, 9)],
    "slice_scatter": [(X, N[:, :2], 1, 1, 9, 2)],
    "constant_pad_nd": [(CUBE, [1, -2, 0, 3], 7.0)],
    "as_strided": [(X, [3, 2], [2, 3], 1)],
    "arange.start_step": [(1, 9, 3), (0, 1, 0.25), (5, 0, -2, {"dtype": torch.float32})],
    "scalar_tensor": [(3,), (torch.finfo().min,)],
    "full": [([2, 1], True), ([], 2.5, {"dtype": torch.float16})],
    "full_like": [(N, 2.5), (N, 2.5, {"dtype": torch.float32})],
    "empty.memory_format": [([2, 0],)],
    "empty_strided empty_permuted": [([2, 0], [1, 0])],
    "_local_scalar_dense": [(M[:1],)],
    "embedding": [(X, IDS), (X, IDS, 1)],
    "_embedding_bag": [(*BAGS, mode, False, None, mode == 1, 1) for mode in range(3)],
    "_embedding_bag_forward_only": [(*BAGS, 0, False, normal(5))],
    "index_select": [(X, 1, IDS[0]), (X, 0, IDS[0, 0])],
    "index.Tensor": [(CUBE, [None, IDS]), (CUBE, [IDS % 2, None, -IDS])],
    "gather": [(X, 0, IDS), (X, -1, ORDER), (Y, 0, IDS[0, 0])],
    "index_put": [
        (X, [None, ORDER[0]], normal(3, 1)),
        (X, [IDS], Y, True),
        (X, [MASK], normal()),
        (X, [None, M > 2], normal(1), True),
        (X, [MASK], normal(int(MASK.sum()))),
        (CUBE, [IDS > 0], normal(4, 4)),
    ],
    "masked_scatter": [(X, M > 2, CUBE)],
    "scatter.src scatter_add": [(X, 1, ORDER, UNIT)],
    "scatter.value": [(N, -1, ORDER, 6)],
    "scatter_reduce.two": [
        (X, 0, IDS % 2, UNIT, how, {"include_self": own})
        for how in ("sum", "prod", "mean", "amax", "amin")
        for own in (True, False)
    ],
    "mean prod any max min argmax argmin amax amin var.correction linalg_vector_norm": [(X,)],
    "sum.dim_IntList": [(MASK, []), (MASK, [0], {"dtype": torch.float32}), (X[0, 0], [0])],
    "mean.dim amax amin any.dims": [(CUBE, [0, -1], True)],
    "prod.dim_int any.dim argmax argmin max.dim min.dim": [(N, 1), (X, 0, True)],
    "var.correction var_mean.correction": [(X, [1], {"correction": 0, "keepdim": True})],
    "linalg_vector_norm": [(X, 1, [0], True), (X, math.inf, [1])],
    "cumsum cumprod": [(MASK, 1), (X, 0), (X[0, 0], 0)],
    "cumsum cumprod sum.dim_IntList prod.dim_int": [
        ((14 * N).to(t), 1) for t in (torch.int8, torch.uint8)
    ],
    "sort": [(X,), (X, 0, True)],
    "sort.stable": [(N, {"stable": True, "descending": True})],
    "topk": [(X, 2), (X, 2, 0, False)],
    "histc": [(X, 5), (N.float(), 4, 0, 5)],
    "bucketize.Tensor": [(N, M.sort()[0], {"right": right}) for right in (True, False)],
    "_softmax _log_softmax": [(X, 0, False)],
    "native_layer_norm": [(CUBE, [3, 4], X, UNIT, 0.1), (X, [4], None, None, 1e-5)],
    "native_group_norm": [(IMAGE, Y, Y.exp(), 2, 4, 42, 2, 0.1)],
    "_native_batch_norm_legit_no_training": [(IMAGE, Y, X[0], X[1], UNIT[0], 0.5, 0.1)],
    "_native_batch_norm_legit.no_stats": [(IMAGE, Y, None, True, 0.5, 0.1)],
    "_cdist_forward": [(CUBE, X, 1.5, None)],
    "_pdist_forward": [(X,)],
    "_fft_r2c": [(X, [0, 1], norm, norm > 0) for norm in range(3)],
    "_fft_c2r": [(torch.fft.rfft(X), [1], norm, 4) for norm in range(3)],
    "_fft_c2c": [(COMPLEX, [0, 1], norm, norm > 1) for norm in range(3)],
    "mm": [(X, X.T)],
    "bmm": [(CUBE, CUBE.mT)],
    "addmm": [(ODD[:3], X, X.T, {"beta": 0}), (Y, X.T, X, {"beta": 2, "alpha": 3})],
    "linear": [(CUBE, X), (Y, X, Y[:3])],
    "_grouped_mm transformers::grouped_mm_fallback": [GROUPED],
    "scaled_dot_product_attention": [
        (Q, K, V, X),
        (*normal(3, 2, 2, 730, 2), normal(2, 1, 1, 730) > 0),  # Long enough to go head by head.
        (Q, K, V, N > 7),  # Two of its queries see no key.
        (Q, K[:, :2], V[:, :2], None, 0.0, True, {"scale": 0.3, "enable_gqa": True}),
    ],
    "convolution": [
        (IMAGE, normal(4, 2, 3, 2), Y, [2, 1], [1], [1, 2], False, [0], 2),
        (IMAGE, normal(4, 3, 3, 2), None, [2, 3], [1, 0], [2, 1], True, [1, 2], 2),
        (CUBE, normal(5, 3, 2), None, [1], [0], [1], False, [0], 1),
    ],
    "max_pool2d_with_indices": [
        (IMAGE, [2]),
        (IMAGE[0].relu(), [3, 2], [2, 2], [1, 1], [2, 1], True),
    ],
    "max_pool3d_with_indices avg_pool3d": [(VIDEO, [2, 3, 2], [], [1, 1, 0])],
    "avg_pool2d": [
        *((IMAGE, [2, 3], [2, 2], [1, 1], True, counts) for counts in (True, False)),
        (IMAGE, [3], [], [0], False, True, 5),
    ],
    "_adaptive_avg_pool2d": [(IMAGE, [3, 8])],
    "_adaptive_avg_pool3d": [(VIDEO, [2, 2, 4])],
    "grid_sampler_2d": [
        (IMAGE, normal(2, 3, 5, 2), *options)
        for options in [(0, 0, False), (0, 2, True), (1, 1, True), (2, 2, False)]
    ],
    "upsample_nearest2d.vec": [
        (IMAGE, [10, 4], None),
        *((IMAGE, None, each) for each in ([2.0, 1.7], [1.1, 2.15], [1.1, 1.1])),
    ],
    "upsample_bilinear2d.vec": [
        (IMAGE, [10, 4], True, None),
        *((IMAGE, None, False, each) for each in ([2.0, 0.7], [1.1, 2.15], [1.1, 1.1])),
    ],
}
CALLS = [
    (name, call if isinstance(call[-1], dict) else (*call, {}))
    for names, calls in CASES.items()
    for name in names.split()
    for call in calls
]
# torch's core operators that a pure function of fixed shapes and no strides has no use for.
NOT_NEEDED = {"nonzero", "rand", "randn", "randperm", "resize_", "atan2.out"}
NOT_NEEDED |= {"_native_batch_norm_legit", "sym_storage_offset"}


def operator(name):
    space, _, name = name.rpartition("::")
    name, _, overload = name.partition(".")
    return getattr(getattr(getattr(torch.ops, space or "aten"), name), overload or "default")


@functools.cache
def results():
    """Those of torch and of JAX. One program for all compiles far sooner than one for each."""
    leaves, structure = jax.tree.flatten([call for _, call in CALLS])
    tensors = {id(leaf): to_numpy(leaf) for leaf in leaves if torch.is_tensor(leaf)}
    # Older torch has this one only on GPUs, and transformers then uses its own.
    same = {"_grouped_mm": "transformers::grouped_mm_fallback"} if torch.__version__ < "2.9" else {}
    expected = [operator(same.get(name, name))(*args, **kwargs) for name, (*args, kwargs) in CALLS]

    def run(arrays):
        calls = structure.unflatten(arrays.get(id(leaf), leaf) for leaf in leaves)
        return [
            graph.apply(operator(name), args, kwargs, like)
            for (name, _), (*args, kwargs), like in zip(CALLS, calls, expected, strict=True)
        ]

    options = {"xla_backend_optimization_level": 0}
    return expected, jax.jit(run, compiler_options=options)(tensors)


@pytest.mark.parametrize("name", sorted(name for name in OPS if not name.startswith("jquant::")))
def test_an_entry_gives_what_torch_does(name):
    pairs = [pair for (own, _), *pair in zip(CALLS, *results(), strict=True) if own == name]
    assert pairs, "It has no case."
    for expected, got in pairs:
        # Some entries leave out the last results, which only torch's backward pass reads.
        for theirs, ours in zip(jax.tree.leaves(expected), jax.tree.leaves(got), strict=False):
            theirs = np.asarray(to_numpy(theirs) if torch.is_tensor(theirs) else theirs)
            assert (ours.dtype, ours.shape) == (
                jax.dtypes.canonicalize_dtype(theirs.dtype),
                theirs.shape,
            )
            rtol = 1e-2 if theirs.dtype.name == "bfloat16" else 1e-5
            np.testing.assert_allclose(np.complex128(ours), np.complex128(theirs), rtol, 1e-5)


def test_the_core_set_is_covered():
    names = (name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::"))
    core = {name_of(op) for op in map(operator, names) if torch.Tag.core in op.tags}
    decomposed = set(map(name_of, torch.export.default_decompositions().keys()))
    assert len(core) > 180
    assert {name for name in core - decomposed - OPS.keys() if "backward" not in name} == NOT_NEEDED

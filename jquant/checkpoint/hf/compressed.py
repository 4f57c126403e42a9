"""compressed-tensors, as llm-compressor writes it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from jquant.architectures.tensors import is_table
from jquant.checkpoint.hf.floats import E4M3, E8M0, block_tile, read_fp8
from jquant.checkpoint.hf.integers import as_stream, integer_tensor, unpack_words, word_count
from jquant.checkpoint.hf.layer import DISAGREE, Layer, Method, check_patterns, not_read
from jquant.checkpoint.hf.settings import is_dense
from jquant.checkpoint.rows import by_rows
from jquant.formats import FORMATS, bitstream
from jquant.formats.plain import PlainTensor
from jquant.formats.scheme import Scheme, Tile, grid_shape, tile_sizes
from jquant.formats.spec import FLOAT_DTYPES
from jquant.utils import patterns
from jquant.utils.options import Options

# The layout of each format. Integers may instead be stored one to a byte.
LAYOUTS = {
    **dict.fromkeys([f"int{bits}" for bits in (2, 3, 4, 5, 6, 8)], "pack-quantized"),
    "fp8": "float-quantized",
    "nvfp4": "nvfp4-pack-quantized",
    "mxfp4": "mxfp4-pack-quantized",
}
_UNPACKED = ("int-quantized", "naive-quantized")
_MXFP8 = "mxfp8-quantized"
# Floats, with the scales by which they are to be rounded.
_DENSE = "dense"
_FORMATS = (*LAYOUTS.values(), *_UNPACKED, _MXFP8, _DENSE, "mixed-precision")
_STRATEGIES = ("tensor", "channel", "group", "tensor_group", "block")


class _Group(NamedTuple):
    scheme: Scheme
    layout: str
    act_order: bool
    activations: str | None


class CompressedTensors(Method):
    MARKS = tuple(
        f".weight_{part}"
        for part in ("packed", "scale", "shape", "zero_point", "g_idx", "global_scale")
    )
    STATIC_SCALES = (
        *(
            f".{side}_{part}"
            for side in ("input", "output", *"qkv")
            for part in ("scale", "zero_point")
        ),
        ".input_global_scale",
    )

    def __init__(self, fields: Mapping[str, Any]) -> None:
        _refuse_other_layouts(fields)
        self._cache = _in_words(fields.get("kv_cache_scheme"))
        self._groups: dict[str, _Group] = {}
        groups = _options("config_groups", fields.get("config_groups") or {})
        for name, group in groups.fields.items():
            options = _options(f"the group {name!r}", group)
            if options.get("weights") is not None:
                layout = options.get("format", fields.get("format") or _DENSE)
                targets = map(str, options.listed("targets"))
                self._groups |= dict.fromkeys(targets, _read_group(options, layout))
        self._patterns = sorted(target[3:] for target in self._groups if target.startswith("re:"))
        check_patterns(self._patterns)

    def read(self, layer: Layer) -> PlainTensor:
        group = self._group(layer.name)
        if group.scheme.row.kind == "int":
            return _read_integers(layer, group)
        # Early versions store zero points for floats too.
        if ".weight_zero_point" in layer and layer.entry(".weight_zero_point").read().any():
            raise not_read("floats with zero points")
        if group.scheme.bits == 4:
            return _read_fp4(layer, group.scheme)
        return read_fp8(layer, ".weight_scale", group.scheme.tile, group.layout == _MXFP8)

    def activations(self, layer: str) -> str | None:
        return self._group(layer).activations

    def cache(self) -> str | None:
        return self._cache

    def _group(self, layer: str) -> _Group:
        """A target that names the layer comes first, then a pattern, then the layer's class."""
        fitting = [f"re:{p}" for p in self._patterns if patterns.fits(p, layer, "match")]
        kind = "Embedding" if is_table(layer) else "Linear"
        for target in layer, *fitting, kind:
            if target in self._groups:
                return self._groups[target]
        raise ValueError(f"{layer!r} is quantized, but no config group targets it. {DISAGREE}")


def _options(what: str, fields: object) -> Options:
    if not isinstance(fields, dict):
        raise ValueError(f"{what} must be an object, not {fields!r:.80}.")
    return Options(fields)


def _refuse_other_layouts(fields: Mapping[str, Any]) -> None:
    for key in "sparsity_config", "moe_sparsity_config":
        if not is_dense(fields.get(key)):
            raise not_read(f"sparse weights ({key}={fields[key]!r:.120})")
    transforms = _options("transform_config", fields.get("transform_config") or {})
    schemes = _options("transform_config", transforms.get("config_groups", transforms.fields))
    if not all(map(_is_in_the_weights, schemes.fields.values())):
        raise not_read("rotations or other transforms of activations (transform_config)")
    if (layout := fields.get("format") or _DENSE) not in _FORMATS:
        raise not_read(f"compressed-tensors' format {layout!r}")


def _is_in_the_weights(transform: object) -> bool:
    """Such a transform, as SpinQuant's first two, was applied before the weights were saved."""
    uses = _options("a transform", transform).listed("apply")
    places = [_options("a transform's use", use).get("location") for use in uses]
    return bool(places) and all(place in ("weight_input", "weight_output") for place in places)


def _read_group(group: Options, layout: Any) -> _Group:
    if layout not in _FORMATS:
        raise not_read(f"compressed-tensors' format {layout!r}")
    weights = _options("weights", group.get("weights"))
    tile = _tile(weights)
    scheme = Scheme(_format(weights, tile), tile, weights.flag("symmetric", True))
    others: tuple[str, ...] = (*_UNPACKED, _DENSE) if scheme.row.kind == "int" else ()
    others = ("naive-quantized", _MXFP8) if scheme.format == "fp8" else others
    if layout == _DENSE and _DENSE not in others:
        raise not_read(f"{scheme} weights that were saved uncompressed")
    if layout not in (LAYOUTS[scheme.format], *others, "mixed-precision"):
        raise ValueError(f"the format {layout!r} cannot hold weights in {scheme}. {DISAGREE}")
    outputs = _in_words(group.get("output_activations"))
    sides = _in_words(group.get("input_activations")), outputs and f"outputs in {outputs}"
    act_order = weights.get("actorder") in ("group", "dynamic", True)
    return _Group(scheme, layout, act_order, "; ".join(filter(None, sides)) or None)


def _tile(weights: Options) -> Tile:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    strategy = weights.choice("strategy", _STRATEGIES, implied)
    if strategy == "block":
        return block_tile(weights.get("block_structure"))
    if strategy.endswith("group"):
        return weights.size("group_size"), 1
    return None, 1 if strategy == "channel" else None


def _format(weights: Options, tile: Tile) -> str:
    kind, bits = weights.get("type", "int"), weights.size("num_bits", 8)
    if kind == "int" and f"int{bits}" in LAYOUTS:
        return f"int{bits}"
    if kind == "float" and bits == 8:
        return "fp8"
    for name in "nvfp4", "mxfp4":
        if (kind, bits, tile) == ("float", 4, (FORMATS[name].group, 1)):
            return name
    raise not_read(f"weights of type {kind!r} with num_bits={bits} and group_size={tile[0]}")


def _in_words(rounding: object) -> str | None:
    if rounding is None:
        return None
    options = _options("a scheme for activations", rounding)
    kind = "fp" if options.get("type") == "float" else "int"
    size = options.get("group_size")
    unit = f"group of {size}" if size else options.get("strategy", "tensor")
    symmetry = "" if options.get("symmetric", True) else ", asymmetric"
    when = "dynamic" if options.get("dynamic") else "static"
    return f"{kind}{options.get('num_bits', 8)} per {unit}{symmetry}, {when}"


def _read_integers(layer: Layer, group: _Group) -> PlainTensor:
    bits, tile, symmetric = group.scheme.bits, group.scheme.tile, group.scheme.symmetric
    if group.layout in (*_UNPACKED, _DENSE) or (
        group.layout == "mixed-precision" and ".weight" in layer
    ):
        outputs, inputs = layer.shape(".weight", 2)
        dense = group.layout == _DENSE
        signed = _rounded(layer, group.scheme) if dense else layer.checked(".weight", [np.int8])
        codes = by_rows(lambda rows: bitstream.pack(_unsigned(rows, bits), bits), signed, inputs)
    else:
        outputs, inputs = layer.read(".weight_shape", [np.int32, np.int64], [2]).tolist()
        words = layer.read(".weight_packed", [np.int32], (outputs, word_count(inputs, bits)))
        codes = as_stream(words, bits, inputs)
    parts = {"codes": codes, "scale": layer.grid(".weight_scale", tile, (outputs, inputs))}
    if not symmetric or ".weight_zero_point" in layer:
        parts["zero"] = _zero_points(layer, bits, grid_shape(tile, inputs, outputs)[::-1])
    groups = _group_indices(layer, inputs, required=group.act_order)
    return integer_tensor(bits, tile, (outputs, inputs), parts, symmetric=symmetric, groups=groups)


def _group_indices(layer: Layer, inputs: int, required: bool = False) -> np.ndarray | None:
    """A g_idx that was never filled in holds -1."""
    if not (required or ".weight_g_idx" in layer):
        return None
    groups = layer.read(".weight_g_idx", [np.int32, np.int64], [inputs])
    return None if (groups == -1).all() else groups


def _rounded(layer: Layer, scheme: Scheme) -> np.ndarray:
    """The int8 values to which compressed-tensors would round a float weight, in its own type."""
    outputs, inputs = shape = layer.shape(".weight", 2)
    width, height = tile_sizes(scheme.tile, inputs, outputs)
    groups = _group_indices(layer, inputs)
    columns = np.arange(inputs) // width if groups is None else groups

    def spread(suffix: str, dtypes: Any) -> np.ndarray:
        grid = layer.grid(suffix, scheme.tile, shape, dtypes)
        return grid[np.arange(outputs) // height].take(columns, axis=1, mode="clip")

    with np.errstate(all="ignore"):
        steps = layer.read(".weight", FLOAT_DTYPES) / spread(".weight_scale", FLOAT_DTYPES)
    if ".weight_zero_point" in layer:
        steps += spread(".weight_zero_point", [np.int8]).astype(steps.dtype)
    if np.isnan(steps).any():
        raise ValueError("it holds NaN, or a scale of zero. Quantize the model again.")
    half = 2 ** (scheme.bits - 1)
    return np.rint(steps.astype(np.float32).clip(-half, half - 1)).astype(np.int8)


def _zero_points(layer: Layer, bits: int, shape: tuple[int, ...]) -> np.ndarray:
    if layer.entry(".weight_zero_point").dtype == np.int8:
        return _unsigned(layer.read(".weight_zero_point", [np.int8], shape), bits)
    words = layer.read(".weight_zero_point", [np.int32], (word_count(shape[0], bits), shape[1]))
    return unpack_words(words.T, bits, shape[0]).T


def _unsigned(values: np.ndarray, bits: int) -> np.ndarray:
    codes = values.view(np.uint8) + np.uint8(2 ** (bits - 1))
    if codes.max() >= 2**bits:
        raise ValueError(f"it holds integers that do not fit in {bits} bits. {DISAGREE}")
    return codes


def _read_fp4(layer: Layer, scheme: Scheme) -> PlainTensor:
    outputs, pairs = layer.shape(".weight_packed", 2)
    shape = outputs, 2 * pairs
    parts = {"codes": layer.read(".weight_packed", [np.uint8])}
    if scheme.row.two_level:
        parts["scale"] = layer.grid(".weight_scale", scheme.tile, shape, [E4M3])
        with np.errstate(divide="ignore"):
            parts["outer_scale"] = 1 / layer.read(".weight_global_scale", [np.float32], (1, 1))
    else:
        parts["scale"] = layer.grid(".weight_scale", scheme.tile, shape, [np.uint8, E8M0]).view(
            E8M0
        )
    return PlainTensor(scheme, shape, parts)

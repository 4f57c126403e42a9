"""What the exports share: their source, their destination, and exact changes of a weight's form."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from jquant.architectures.registry import read_architecture, text_config
from jquant.checkpoint import hub
from jquant.checkpoint.companions import CONFIG
from jquant.checkpoint.reader import Checkpoint
from jquant.checkpoint.rows import by_rows
from jquant.config.config import as_config
from jquant.formats import bitstream
from jquant.formats.activations import CacheRounding, in_words
from jquant.formats.plain import PlainTensor, Tensor
from jquant.formats.scheme import tile_sizes
from jquant.interop.fusion import quantized_together
from jquant.models.weights import state_dict
from jquant.models.weights.chunked import ChunkedReader
from jquant.utils.errors import naming
from jquant.utils.textfiles import parse_json


def load_source(
    source: str, quant: str | None, fused: bool = False
) -> tuple[dict[str, Tensor], dict[str, bytes]]:
    """A language model's tensors under their `state_dict` names, and its other files.

    If `fused`, the layers that vLLM fuses are quantized to one global scale.
    """
    config, fields = None if quant is None else as_config(quant), hub.model_config(source)
    with naming(f"The config of {source}"):
        model = read_architecture(fields)
    schemes = {} if config is None else state_dict.plan(model, config)
    checkpoint = Checkpoint(hub.weights_path(source))
    refuse_rounding({}, (config._kv_cache if config else None) or checkpoint.kv_cache)
    with ChunkedReader(model, checkpoint, schemes, None) as reader:
        tensors = quantized_together(reader) if fused else {}
        rest = [info for info in reader.infos if info.name not in tensors]
        tensors |= zip((info.name for info in rest), reader.each(rest), strict=True)
    refuse_rounding(tensors)
    files = checkpoint.files() | {CONFIG: json.dumps(text_config(checkpoint.config)).encode()}
    return {info.name: tensors[info.name] for info in reader.infos}, files


def refuse_rounding(tensors: Mapping[str, Tensor], cache: CacheRounding | None = None) -> None:
    """Smoothed or rotated codes, without their inputs part, would be another weight."""
    found = [f"the KV cache is in {cache}"] if cache else []
    for name, tensor in tensors.items():
        if isinstance(tensor, PlainTensor) and (
            words := in_words(tensor.activations, tensor.parts)
        ):
            found.append(f"{name} has activations ({words})")
    if found:
        raise ValueError(
            f"An export holds weights only, but {found[-1]}. Convert the float model with a config "
            "that has no 'activations' and no 'kv_cache'."
        )


def float_config(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The model's config.json, less what it says of quantization."""
    config = parse_json(files[CONFIG])
    if (config.pop("quantization_config", None) or {}).get("activations"):
        warnings.warn(
            "The source asks for quantized activations. The export leaves them in float.",
            stacklevel=2,
        )
    return config


def check_vacant(path: Path) -> None:
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        raise FileExistsError(f"{path} exists, and is left alone. Remove it, or choose a new name.")


def fits(values: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether the type holds every value exactly."""
    with np.errstate(over="ignore"):
        return np.array_equal(values.astype(dtype).astype(values.dtype), values)


def unpacked_codes(tensor: PlainTensor) -> np.ndarray:
    """uint8 [out, in], for a format of at most 8 bits."""
    bits, inputs = tensor.scheme.bits, tensor.shape[-1]

    def unpack(rows: np.ndarray) -> np.ndarray:
        return bitstream.unpack(rows, bits, inputs).astype(np.uint8)

    return by_rows(unpack, tensor.parts["codes"], inputs)


def spread(tensor: PlainTensor, name: str, group: int) -> np.ndarray:
    """A grid times its outer one, as float32 [out, in / group]. `group` must divide its tiles."""
    outputs, inputs = tensor.shape
    values = np.ones((outputs, inputs // group), np.float32)
    for part in {name, f"outer_{name}"} & tensor.parts.keys():
        width, height = tile_sizes(tensor.spec.tile(part), inputs, outputs)
        grid = tensor.parts[part].astype(np.float32)
        values *= grid[np.arange(outputs) // height][:, np.arange(0, inputs, group) // width]
    return values


def cannot_hold(target: str, tensor: PlainTensor, reason: str, nearest: str | None) -> ValueError:
    advice = (
        f"The nearest scheme that works is {nearest}: convert the float model with "
        f"'--quant {nearest}'."
        if nearest
        else "No scheme works for this layer: give it a rule whose scheme is null."
    )
    return ValueError(
        f"{target} cannot hold this {tensor.scheme} weight exactly: {reason}. {advice}"
    )

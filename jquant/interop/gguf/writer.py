"""`jquant convert --to gguf`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from jquant.checkpoint import atomic
from jquant.checkpoint.plain import PlainTensor, Tensor
from jquant.errors import naming
from jquant.interop.export import check_vacant, fits, float_config, load_source
from jquant.interop.gguf import vocabulary
from jquant.interop.gguf.config import ROPE_FACTORS, from_config
from jquant.interop.gguf.container import FLOAT_TYPES
from jquant.interop.gguf.encode import encode
from jquant.interop.gguf.names import FAMILIES, is_conv1d, paired_rows
from jquant.models.architecture import read_architecture

_TYPES = gguf.GGUFValueType
_VALUE_TYPES = {
    bool: _TYPES.BOOL,
    int: _TYPES.UINT32,
    float: _TYPES.FLOAT32,
    str: _TYPES.STRING,
    list: _TYPES.ARRAY,
}


def export(source: str, out: Path, quant: str | None) -> None:
    """Writes the file `out`; or model.gguf in it, if it is a folder."""
    out = out / "model.gguf" if out.is_dir() else out
    check_vacant(out)
    write(out, *load_source(source, quant))


def write(out: Path, tensors: Mapping[str, Tensor], files: Mapping[str, bytes]) -> None:
    config = float_config(files)
    model = read_architecture(config)
    architecture, keys, rope_factors = from_config(config, model)
    metadata = {f"{architecture}.{key}": value for key, value in keys.items()}
    metadata |= vocabulary.to_metadata(files, model.vocabulary)

    writer = gguf.GGUFWriter(None, architecture)
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in metadata.items():
        writer.add_key_value(key, value, _VALUE_TYPES[type(value)])
    if rope_factors is not None:
        writer.add_tensor(ROPE_FACTORS, rope_factors)
    for name, tensor in tensors.items():
        with naming(name):
            if isinstance(tensor, np.ndarray) and is_conv1d(config, name):
                tensor = tensor.T
            _add_tensor(writer, keys, name, tensor)
    with atomic.replacing(out) as draft:
        try:
            writer.write_header_to_file(draft)
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()


def _add_tensor(
    writer: gguf.GGUFWriter, keys: Mapping[str, Any], name: str, tensor: Tensor
) -> None:
    family = FAMILIES[writer.arch]
    name = family.to_gguf(name) or name
    type_id, data = encode(tensor) if isinstance(tensor, PlainTensor) else _floats(tensor)
    if key := family.head_count_key(name):
        data = data[paired_rows(len(data), keys[key])]
    writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType(type_id))


def _floats(values: np.ndarray) -> tuple[int, np.ndarray]:
    """A matrix takes the narrowest type that is exact. llama.cpp needs vectors in float32."""
    exact = [id_ for id_, dtype in FLOAT_TYPES.items() if fits(values, dtype)]
    type_id = max(exact, default=0) if values.ndim > 1 else 0
    return type_id, values.astype(FLOAT_TYPES[type_id], order="C")

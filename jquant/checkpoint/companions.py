"""The files of a model's folder that are not its weights."""

import fnmatch
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path

from jquant.utils import limits
from jquant.utils.errors import printable
from jquant.utils.textfiles import is_present, read_bytes, read_text

CONFIG = "config.json"
TOOL_TEMPLATE = "additional_chat_templates/tool_use.jinja"
# What a language model reads.
COMPANIONS = (
    TOOL_TEMPLATE,
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
)
# sentence-transformers' list of the subfolders that are part of a model.
MODULES = "modules.json"
# Beside Flax's variables. Named config.json, it would have transformers fill a model at random.
TORCH_CONFIG = "torch_config.json"

_WEIGHTS = (
    *(".safetensors", ".gguf", ".bin", ".pt", ".pth", ".ckpt", ".h5", ".keras", ".msgpack"),
    *(".ot", ".onnx", ".onnx_data", ".tflite", ".mlmodel", ".nemo"),
)
# The model's own weights, in any framework; and what says how those are stored.
_OWN_WEIGHTS = ("model*", "*_model.*", "*_model-*", "consolidated*", "*.gguf", "*.tflite", "*.onnx")
_OUTDATED = ("*.index.json", "quant*_config.json", "hf_quant_config.json", TORCH_CONFIG)
_BLOCK_BYTES = 4096


def companions(folder: Path) -> dict[str, bytes]:
    return {name: read_bytes(folder / name) for name in COMPANIONS if is_present(folder / name)}


def listing(folder: Path) -> dict[str, int]:
    """The size of each file, by its path from the folder. Hidden ones are other tools' own."""
    return dict(_walk(folder, (folder.stat(),), ""))


def _walk(
    folder: Path, above: tuple[os.stat_result, ...], prefix: str
) -> Iterator[tuple[str, int]]:
    for path in sorted(folder.glob("[!.]*")):
        if path.is_file():
            yield prefix + path.name, path.stat().st_size
        elif path.is_dir() and not any(os.path.samestat(path.stat(), each) for each in above):
            yield from _walk(path, (*above, path.stat()), f"{prefix}{path.name}/")


def to_keep(folder: Path, sizes: Mapping[str, int]) -> list[str]:
    """The files that a converted model takes along, but for the config and the companions.

    Warns of any that it leaves, unless that is the model's weights in some form.
    """
    modules = _module_folders(folder)
    # Such as onnx/, or a trainer's checkpoint-500/.
    other_models = {_top(name) for name in sizes if name.endswith(_WEIGHTS)} - modules - {""}
    left, kept, room = {f"{top}/" for top in other_models}, [], limits.FILE_BYTES
    for name in sorted(sizes, key=lambda name: (_top(name) not in ("", *modules), sizes[name])):
        if _top(name) in other_models or _is_replaced(name):
            continue
        # transformers would look for an adapter's weights, if it found the adapter's config.
        is_weights = (name.endswith(_WEIGHTS) and not _top(name)) or name == "adapter_config.json"
        if is_weights or sizes[name] + _BLOCK_BYTES > room:
            left.add(name)
        else:
            kept.append(name)
            room -= sizes[name] + _BLOCK_BYTES
    if left:
        warnings.warn(
            f"Not copied from the source: {printable(', '.join(sorted(left))):.300}. These are "
            f"other weights or pickles, or go past {limits.FILE_BYTES >> 20} MiB. Copy any that "
            "you need.",
            stacklevel=2,
        )
    return sorted(kept)


def _is_replaced(name: str) -> bool:
    patterns = CONFIG, *COMPANIONS, *_OUTDATED, *(_OWN_WEIGHTS if name.endswith(_WEIGHTS) else ())
    matches = any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)
    return matches and not _top(name) and not name.startswith("adapter")


def _top(name: str) -> str:
    return name.partition("/")[0] if "/" in name else ""


def _module_folders(folder: Path) -> set[str]:
    """Their weights, such as a last dense layer's, are part of the model."""
    text = read_text(folder / MODULES) if is_present(folder / MODULES) else ""
    return set(re.findall(r'"path"\s*:\s*"([^"/]+)', text))

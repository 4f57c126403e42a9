"""AutoRound's own label on integers that are packed as GPTQ or AWQ packs them."""

import re
from collections.abc import Mapping
from typing import Any

from jquant.checkpoint.hf.awq import Awq
from jquant.checkpoint.hf.gptq import Gptq
from jquant.checkpoint.hf.layer import Layer, Method, check_patterns, not_read
from jquant.formats.plain import PlainTensor
from jquant.utils import patterns

_ROTATIONS = "rotation_config", "spinquant_config", "hadamard_config", "transform_config"
# Those that store a zero point as it is. Some name the kernel that they were packed for.
_GPTQ_V2 = re.compile(r"auto_round(:(gptqmodel.*|exllamav2|triton(v2)?))?")


class AutoRound(Method):
    MARKS, PARTS = Gptq.MARKS, Gptq.PARTS

    def __init__(self, fields: Mapping[str, Any]) -> None:
        self._fields = fields
        self._packing = str(fields.get("packing_format") or fields.get("backend") or "auto")
        self._extras = extras = fields.get("extra_config") or {}
        if not isinstance(extras, dict) or not all(isinstance(e, dict) for e in extras.values()):
            raise ValueError(f"extra_config must map layers to settings, not {extras!r:.80}.")
        self._patterns = [key for key in extras if not re.fullmatch(r"[\w.]+", key)]
        check_patterns(self._patterns)
        self._method(fields)

    def read(self, layer: Layer) -> PlainTensor:
        return self._method(self._settings(layer.name)).read(layer)

    def activations(self, layer: str) -> str | None:
        bits = self._settings(layer).get("act_bits")
        return None if bits in (None, 16, 32) else f"{bits} bits, as AutoRound rounds them"

    def _settings(self, layer: str) -> Mapping[str, Any]:
        """A key of `extra_config` is a layer's name, or a pattern to search that for."""
        words = layer.split(".")
        runs = (".".join(words[a:b]) for b in range(len(words), 0, -1) for a in range(b))
        fitting = [key for key in self._patterns if patterns.fits(key, layer, "search")]
        key = next((key for key in (*runs, *fitting) if key in self._extras), None)
        return {**self._fields, **self._extras.get(key, {})}

    def _method(self, fields: Mapping[str, Any]) -> Method:
        for key in _ROTATIONS:
            if fields.get(key):
                raise not_read(f"weights with rotations ({key})")
        if not str(kind := fields.get("data_type") or "int").startswith("int"):
            raise not_read(f"AutoRound's data_type {kind!r:.80}, only 'int'")
        # The zero points are always stored, and only a symmetric layer's may be left out.
        usual = {key: fields.get(key) for key in ("bits", "group_size", "sym")}
        if "awq" in self._packing:
            return Awq(usual)
        if _GPTQ_V2.fullmatch(self._packing):
            return Gptq(usual | {"checkpoint_format": "gptq_v2"})
        if "gptq" in self._packing or self._packing == "auto":
            return Gptq(usual)
        raise not_read(f"AutoRound's packing_format {self._packing!r:.80}")

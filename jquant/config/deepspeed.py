"""DeepSpeed's two dialects: small floats (DeepSpeedFP), and `weight_quantization`'s integers."""

from collections.abc import Mapping
from typing import Any

from jquant.config.rules import Rule
from jquant.config.values import boolean, fields_of, integer, positive
from jquant.errors import naming
from jquant.scheme import Scheme

FP_FORMATS = {4: "fp4", 6: "fp6", 8: "ds_fp8", 12: "fp12"}
FP_GROUP_SIZE = 512
INT_BITS = (4, 8)


def read_fp(config: Mapping[str, Any]) -> tuple[Rule, ...]:
    fields = fields_of(config, required=["bits"], optional=["group_size", "quant_method"])
    name = FP_FORMATS[integer("bits", fields["bits"], FP_FORMATS)]
    group = positive("group_size", fields.get("group_size", FP_GROUP_SIZE))
    return (Rule("*", Scheme(name, (group, 1), method="deepspeed"), kinds=("linear",)),)


def read_int(config: Mapping[str, Any]) -> tuple[Rule, ...]:
    """Reads `weight_quantization`. The rest of a DeepSpeed config is about other things."""
    sections = ["post_init_quant", "quantized_initialization"]
    with naming("weight_quantization"):
        fields = fields_of(config["weight_quantization"], optional=sections)
        named, everywhere = (fields.get(section) or {} for section in sections)
        if not isinstance(named, Mapping) or not all(isinstance(key, str) for key in named):
            raise ValueError(f"'post_init_quant' must map names to settings, not be {named!r:.80}.")
        rules = [Rule(key, _int_scheme(key, value), "substring") for key, value in named.items()]
        if everywhere:
            rules.append(Rule("*", _int_scheme(sections[1], everywhere)))
        if not rules:
            raise ValueError(f"it quantizes nothing. Fill in {' or '.join(map(repr, sections))}.")
    return tuple(rules)


def _int_scheme(name: str, settings: object) -> Scheme:
    with naming(repr(name)):
        fields = fields_of(settings, required=["num_bits", "group_size", "group_dim", "symmetric"])
        bits = integer("num_bits", fields["num_bits"], INT_BITS)
        group = positive("group_size", fields["group_size"])
        # DeepSpeed's weights are [out, in].
        tile = (group, 1) if integer("group_dim", fields["group_dim"], (0, 1)) else (1, group)
        symmetric = boolean("symmetric", fields["symmetric"])
    # DeepSpeed has the field, but no symmetric quantizer to follow.
    return Scheme(f"int{bits}", tile, symmetric, method="minmax" if symmetric else "deepspeed")

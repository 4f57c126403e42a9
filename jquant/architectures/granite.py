"""Granite, dense or a mixture: Llama with four multipliers."""

import dataclasses

from jquant.architectures import llama, mixtures
from jquant.architectures.description import Architecture
from jquant.utils.options import Options


def read(options: Options) -> Architecture:
    model = llama.read(options)
    return dataclasses.replace(
        model,
        score_scales=(options.number("attention_multiplier", 1),) * model.layers,
        embedding_scale=options.number("embedding_multiplier", 1),
        residual_scale=options.number("residual_multiplier", 1),
        logit_divisor=options.number("logits_scaling", 1),
    )


def read_mixture(options: Options) -> Architecture:
    return mixtures.with_experts(read(options), options)


_KEYS = {
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_MIXTURE = mixtures.relative(
    "granitemoe",
    "GraniteMoeForCausalLM",
    router="block_sparse_moe.router",
    read=read_mixture,
    defaults=dict(num_local_experts=8, num_experts_per_tok=2),
    renamed={
        r"\.input_linear\.weight$": ".experts.gate_up_proj",
        r"\.output_linear\.weight$": ".experts.down_proj",
        r"\.router\.layer\.": ".router.",
    },
)

FAMILIES = tuple(
    family.in_gguf(_KEYS, paired=True)
    for family in (llama.relative("granite", "GraniteForCausalLM", read=read), _MIXTURE)
)

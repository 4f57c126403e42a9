"""What the mixtures of experts share: a router, and two stacks in the place of the MLP."""

import dataclasses
from typing import Any

from jquant.architectures import llama
from jquant.architectures.description import Architecture, Experts, Family
from jquant.utils import limits
from jquant.utils.options import Options


def with_experts(model: Architecture, options: Options, **fields: Any) -> Architecture:
    """`fields` are those of `Experts` that differ from Mixtral's."""
    usual = options.get("num_local_experts")
    name = "num_local_experts" if options.get("num_experts") is None else "num_experts"
    count = options.size(name, usual, most=limits.EXPERTS)
    chosen = options.size("num_experts_per_tok", most=count)
    experts = Experts(count, chosen, **{"width": model.mlp_width, **fields})
    return dataclasses.replace(model, experts=experts, biased=model.biased - llama.MLP)


def relative(model_type: str, class_name: str, router: str, **changes: Any) -> Family:
    """Llama's description, with experts beside this router."""
    home = router.partition(".")[0]
    block = {
        **llama.LLAMA.block,
        "ffn_gate_inp": router,
        "ffn_gate_up_exps": f"{home}.experts.gate_up_proj",
        "ffn_down_exps": f"{home}.experts.down_proj",
    }
    keys = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}
    return llama.relative(model_type, class_name, block=block, **changes).in_gguf(keys)

"""Tiny random transformers models, as the reference for ours."""

import numpy as np
import tokenizers
import torch
import transformers

IDS = np.random.default_rng(0).integers(0, 96, (2, 24))
_SIZES = dict(vocab_size=96, hidden_size=64, num_hidden_layers=2, num_attention_heads=4)
_LLAMA = dict(intermediate_size=80, num_key_value_heads=2, max_position_embeddings=256)
_EAGER = "gemma2", "gpt_oss"


def save_tiny(folder, model_type="llama", **options):
    """Biases and norms are random too, so that leaving one out shows."""
    sizes = _SIZES | ({"n_positions": 256} if model_type == "gpt2" else _LLAMA)
    # Only this implementation has soft caps and sinks.
    options = options | {"attn_implementation": "eager"} if model_type in _EAGER else options
    config = transformers.AutoConfig.for_model(
        model_type, bos_token_id=1, eos_token_id=2, **sizes | options
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * 0.15
    model.save_pretrained(folder)
    return model


def letter_tokenizer():
    letters = [*map(chr, range(32, 127)), "\n"]
    return tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(letters)}, []))


def logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits.numpy()


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(logits(model, [ids])[0, -1].argmax()))
    return ids[len(prompt) :]

"""From a name on the Hub to a JAX serving function, at 4 bits: sentence embeddings."""

import jax
import jax.numpy as jnp
import transformers

import torch_bridge

NAME = "sentence-transformers/all-MiniLM-L6-v2"
texts = ["The cat sleeps on the sofa.", "A kitten naps on the couch.", "Interest rates rose."]

tokens = transformers.AutoTokenizer.from_pretrained(NAME)(texts, padding=True, return_tensors="np")
fn, params = torch_bridge.to_function(torch_bridge.load_model(NAME, "int4"), **tokens)


@jax.jit
def embed(params: dict, tokens: dict) -> jax.Array:
    states = fn(params, **tokens)["last_hidden_state"]
    sums = jnp.einsum("bt,btd->bd", tokens["attention_mask"], states)
    return sums / jnp.linalg.norm(sums, axis=-1, keepdims=True)


vectors = embed(params, dict(tokens))
print(f"Similarities to {texts[0]!r}: {vectors @ vectors[0]}")

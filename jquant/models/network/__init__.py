"""The Flax modules of a language model, and its KV cache."""

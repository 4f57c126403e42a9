"""Language models in Flax: their layers, cache, sampling and loading."""

"""Language models: `load_model`, and `jquant quantize`."""

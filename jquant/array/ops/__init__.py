"""The ops on packed weights: their XLA definitions, and the choice of back end."""

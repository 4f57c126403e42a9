"""Measurements for `jquant bench`. The scripts in benchmarks/ add other libraries to them."""

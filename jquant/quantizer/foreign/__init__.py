"""Other libraries' quantizers. They run in NumPy, as every rounding shows in their codes."""

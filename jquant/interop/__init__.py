"""Other libraries' packed tensors, and exports to their formats."""

"""Other libraries' formats: their checkpoints, read and written, and their packed tensors."""

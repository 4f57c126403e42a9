"""What makes a model that was written for floats run packed, in any framework."""

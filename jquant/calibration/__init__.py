"""Methods that need data, for any model."""

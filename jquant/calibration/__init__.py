"""Methods that need data."""

"""One packed weight on a mesh of devices."""

"""Where a model's weights lie: on huge pages, on a mesh, or offloaded."""

site_name: jquant
docs_dir: build/manual # `make docs` fills it.
site_dir: build/site
use_directory_urls: false # So that it can be read from the disk.
theme:
  name: readthedocs
  navigation_depth: 2
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - mkdocs-click
  - pymdownx.highlight: {use_pygments: false} # The theme highlights.
  - pymdownx.superfences
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            # One entry may describe several arguments, and tests/test_docstrings.py checks them.
            docstring_options: {warnings: false, returns_multiple_items: false, returns_named_value: false}
            docstring_section_style: list
            filters: ["!^_"]
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - README.md
  - Models:
      - docs/jax.md
      - docs/flax.md
      - docs/language-models.md
      - docs/serving.md
      - docs/torch.md
      - docs/torch-to-jax.md
      - docs/checkpoints.md
  - Accuracy:
      - docs/formats.md
      - docs/configs.md
      - docs/calibration.md
      - docs/activations.md
      - docs/training.md
  - Machines:
      - docs/install.md
      - docs/gpu.md
      - docs/sharding.md
      - docs/large-models.md
      - docs/benchmarks.md
  - Reference:
      - docs/api.md
      - docs/reference/weights.md
      - docs/reference/models.md
      - docs/reference/language-models.md
      - docs/reference/configs.md
      - docs/reference/training.md
      - docs/reference/torch.md
      - docs/reference/commands.md
      - docs/file-format.md
      - docs/limits.md
      - docs/architecture.md

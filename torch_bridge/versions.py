"""Importing this raises unless transformers is recent enough for the plug-in."""

import re

import transformers

_OLDEST = 5, 9  # As in the extra "torch".


def _check() -> None:
    version = getattr(transformers, "__version__", "0")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < _OLDEST:
        oldest = ".".join(map(str, _OLDEST))
        raise ImportError(
            f"torch_bridge's load_model and JQuantConfig need transformers {oldest} or newer, but "
            f"{version} is installed. Run: pip install 'transformers>={oldest}'. The layers and "
            "quantize_model work without it.",
            name="transformers",
        )


_check()

"""Converts another library's quantized checkpoint to jquant's format. NumPy only."""

from pathlib import Path

from jquant.checkpoint import hub
from jquant.checkpoint.reader import Checkpoint, needs_torch
from jquant.checkpoint.writer import write_checkpoint


def open_unless_pickled(source: hub.Source) -> Checkpoint | None:
    path = hub.weights_path(source)
    return None if hub.lacks_weights(source, path) or needs_torch(path) else Checkpoint(path)


def convert_if_foreign(source: str, out: Path) -> bool:
    """Whether the source was such a checkpoint. It may be of any architecture."""
    if (checkpoint := open_unless_pickled(source)) is None:
        return False
    if checkpoint.origin in (None, "jquant"):
        return False
    write_checkpoint(out, checkpoint.items(), files=hub.other_files(source) | checkpoint.files())
    return True

"""Converts another library's quantized checkpoint to jquant's format. NumPy only."""

from pathlib import Path

from jquant.checkpoint.hub import weights_path
from jquant.checkpoint.reader import Checkpoint
from jquant.checkpoint.writer import write_checkpoint


def convert_if_foreign(source: str, out: Path) -> bool:
    """Whether the source was such a checkpoint. It may be of any architecture."""
    try:
        checkpoint = Checkpoint(weights_path(source))
    except OSError:  # It may be one of torch's own files; their reader reports what is wrong.
        return False
    if checkpoint.origin in (None, "jquant"):
        return False
    write_checkpoint(out, checkpoint.items(), files=checkpoint.files())
    return True

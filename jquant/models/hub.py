"""Finds a model's files, on disk or on the Hugging Face Hub."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from jquant.checkpoint.reader import COMPANIONS, CONFIG, Checkpoint, gguf_file, read_config
from jquant.checkpoint.shards import INDEX
from jquant.interop.gguf.container import SPLIT
from jquant.interop.hf.reader import GPTQ_SETTINGS, GPTQ_WEIGHTS

Source = str | os.PathLike[str]


def model_config(source: Source) -> dict[str, Any]:
    """The model's config. From the Hub it comes alone, to be checked before the weights."""
    path = Path(source).expanduser()
    if not path.exists() and path.suffix != ".gguf":
        path = download(source, [CONFIG])
    elif gguf_file(path := weights_path(source)):
        return Checkpoint(path).config
    folder = path if path.is_dir() else path.parent
    if not (folder / CONFIG).exists():
        raise FileNotFoundError(
            f"{folder / CONFIG} does not exist, so {source} is not a model. For a GGUF file on "
            "the Hub, write OWNER/NAME/FILE.gguf."
        )
    return read_config(folder)


def weights_path(source: Source) -> Path:
    """The folder or the file that holds the weights, with the tokenizer's files beside them."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    if path.suffix == ".gguf":
        return _download_gguf(source)
    weights = INDEX, "model*.safetensors", GPTQ_WEIGHTS
    return download(source, [CONFIG, GPTQ_SETTINGS, *weights, *COMPANIONS])


def _download_gguf(source: Source) -> Path:
    """OWNER/NAME/FILE.gguf, with the other parts of a split model."""
    *repository, file = os.fspath(source).split("/", 2)
    if not isinstance(source, str) or len(repository) < 2 or source.startswith((".", "/", "~")):
        raise FileNotFoundError(f"There is no file {source}.")
    path = download("/".join(repository), [SPLIT.sub("-*-of-*.gguf", file)]) / file
    if not path.exists():
        raise FileNotFoundError(f"{'/'.join(repository)} has no file {file}. Check the name.")
    return path


def download(source: Source, patterns: Sequence[str]) -> Path:
    if not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise FileNotFoundError(f"There is no folder or file {source}.")

    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(source, allow_patterns=list(patterns)))
    except errors.GatedRepoError:
        cause = "it is gated. Accept its terms on the Hub, then run 'hf auth login'"
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        cause = "it is neither a folder here nor a public model there. Check the name"
    except errors.LocalEntryNotFoundError:
        cause = "it is not cached, and the Hub did not give it. Check the name and the network"
    except errors.HfHubHTTPError as error:
        cause = " ".join(str(error).split())
    raise OSError(f"Cannot fetch {source!r} from the Hugging Face Hub: {cause}.")

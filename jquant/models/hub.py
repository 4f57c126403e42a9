"""Finds a model's folder, on disk or on the Hugging Face Hub."""

import os
from collections.abc import Sequence
from pathlib import Path

from jquant.checkpoint.reader import CONFIG
from jquant.checkpoint.shards import INDEX
from jquant.checkpoint.writer import COMPANIONS

Source = str | os.PathLike[str]


def config_file(source: Source) -> Path:
    """The model's config.json. From the Hub it comes alone, to be checked before the weights."""
    path = Path(source).expanduser()
    if not path.exists():
        return _download(source, [CONFIG]) / CONFIG
    config = (path if path.is_dir() else path.parent) / CONFIG
    if not config.exists():
        raise FileNotFoundError(f"{config} does not exist, so {source} is not a model.")
    return config


def weights_path(source: Source) -> Path:
    """The folder or the file that holds the weights, with the tokenizer's files beside them."""
    path = Path(source).expanduser()
    if path.exists():
        return path
    return _download(source, [CONFIG, INDEX, "model*.safetensors", *COMPANIONS])


def _download(source: Source, patterns: Sequence[str]) -> Path:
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

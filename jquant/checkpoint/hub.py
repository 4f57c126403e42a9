"""Finds a model's files, on disk or on the Hugging Face Hub."""

import functools
import glob
import os
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from jquant.checkpoint.atomic import real_path
from jquant.checkpoint.companions import COMPANIONS, CONFIG, MODULES, listing, to_keep
from jquant.checkpoint.gguf.container import SPLIT
from jquant.checkpoint.hf.reader import GPTQ_WEIGHTS
from jquant.checkpoint.hf.settings import SETTINGS_FILES
from jquant.checkpoint.reader import Checkpoint, gguf_file, read_config
from jquant.checkpoint.safetensors_files import INDEX, SINGLE, read_index
from jquant.utils.textfiles import read_bytes

Source = str | os.PathLike[str]

# Cached files are found well within this time, and so show no bar.
_QUIET_SECONDS = 1


def model_config(source: Source) -> dict[str, Any]:
    """The model's config. From the Hub it comes alone, to be checked before the weights."""
    path = _local(source)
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
    path = _local(source)
    if path.exists():
        return path
    if path.suffix == ".gguf":
        return _download_gguf(source)
    path = download(source, [CONFIG, *SETTINGS_FILES, INDEX, SINGLE, GPTQ_WEIGHTS, *COMPANIONS])
    if (path / SINGLE).exists() or not (path / INDEX).exists():
        return path
    # A repository may hold other weights too, and its shards may have any names.
    shards = set(read_index(path / INDEX).values())
    return path if all((path / s).exists() for s in shards) else download(source, sorted(shards))


def lacks_weights(source: Source, path: Path) -> bool:
    """Whether `weights_path` gave `path` for a repository that has no safetensors."""
    return not _local(source).exists() and path.is_dir() and not any(path.glob("*.safetensors*"))


def other_files(source: Source) -> dict[str, bytes]:
    """What a conversion copies besides `Checkpoint.files`, such as a preprocessor's config."""
    path = _local(source)
    if path.is_file() and path.name in (SINGLE, "pytorch_model.bin"):
        path = path.parent if (path.parent / CONFIG).exists() else path
    if path.is_dir():
        return {name: read_bytes(path / name) for name in to_keep(path, listing(path))}
    if path.exists() or path.suffix == ".gguf":  # A lone file's neighbours are not its own.
        return {}
    try:
        path = download(source, [CONFIG, MODULES])
        if names := to_keep(path, _remote_listing(str(source), revision=path.name)):
            download(source, list(map(glob.escape, names)))
    except OSError as error:
        warnings.warn(f"{error} Only those of its files that are cached are copied.", stacklevel=2)
        return other_files(download(source, [CONFIG]))
    return {name: read_bytes(path / name) for name in names}


def _local(source: Source) -> Path:
    real_path(path := Path(source).expanduser())  # A loop of links is no name on the Hub.
    return path


def _remote_listing(source: str, revision: str) -> dict[str, int]:
    from huggingface_hub import RepoFile, list_repo_tree

    with _fetching(source):
        tree = list_repo_tree(source.partition("@")[0], revision=revision, recursive=True)
        sizes = {file.path: file.size for file in tree if isinstance(file, RepoFile)}
    return {name: size for name, size in sizes.items() if "/." not in f"/{name}"}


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
    """Of OWNER/NAME, or OWNER/NAME@REVISION. The client retries, and falls back on its cache."""
    if not isinstance(source, str) or source.startswith((".", "/", "~")):
        raise FileNotFoundError(f"There is no folder or file {source}.")

    from huggingface_hub import snapshot_download

    name, _, revision = source.partition("@")
    options: Any = dict(revision=revision or None, tqdm_class=_late_bar())
    with _fetching(source):
        return Path(snapshot_download(name, allow_patterns=list(patterns), **options))


@contextmanager
def _fetching(source: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # Those of its HTTP library and of Xet share no narrower type.
        raise OSError(
            f"Cannot fetch {source!r} from the Hugging Face Hub: {_cause(error)}."
        ) from error


def _cause(error: Exception) -> str:
    from huggingface_hub import constants, errors

    match error:
        case errors.GatedRepoError():
            return "it is gated. Accept its terms on the Hub, then run 'hf auth login'"
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                "it is neither a folder here nor a public model there. Check the name; for a "
                "private model, run 'hf auth login'"
            )
        case errors.RevisionNotFoundError():
            return "the model has no such branch, tag or commit"
        case errors.LocalEntryNotFoundError() if constants.HF_HUB_OFFLINE:
            return "it is neither a folder here nor cached, and HF_HUB_OFFLINE is set"
        case errors.LocalEntryNotFoundError():
            reply = getattr(error.__cause__, "response", None)
            answer = "cannot be reached" if reply is None else f"answered {reply.status_code}"
            return (
                f"it is neither a folder here nor cached, and the Hub {answer}. Check the name and "
                "the network"
            )
    return f"{' '.join(str(error).split()).rstrip('.')} ({type(error).__name__})"


@functools.cache
def _late_bar() -> type:
    from huggingface_hub.utils import tqdm

    class LateBar(tqdm):
        def __init__(self, *args: Any, **options: Any) -> None:
            self._shows_at = time.monotonic() + _QUIET_SECONDS
            super().__init__(*args, **options | {"delay": _QUIET_SECONDS})

        def refresh(self, *args: Any, **options: Any) -> Any:
            """tqdm's delay holds back only its own refreshes, not the client's."""
            return time.monotonic() >= self._shows_at and super().refresh(*args, **options)

    return LateBar

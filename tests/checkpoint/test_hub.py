"""The real Hub client, over a transport that stands in for the Hub. No socket is opened."""

import hashlib
import json

import huggingface_hub
import pytest
from huggingface_hub import constants, utils

from jquant.checkpoint import hub
from jquant.checkpoint.safetensors_files import INDEX
from tests.test_golden import GOLDEN

httpx = utils.httpx
COMMITS = {"main": "a" * 40, "other": "b" * 40}


class Hub:
    """Serves owner/name. `fault` may answer a request in its place."""

    def __init__(self):
        self.files = {file.name: file.read_bytes() for file in (GOLDEN / "model").iterdir()}
        self.fault = lambda request: None

    def __call__(self, request):
        path = request.url.path
        if (response := self.fault(request)) is not None:
            return response
        if "/owner/name" not in path:
            return refusal(401, "RepoNotFound")
        if "/tree/" in path:
            sizes = {name: len(data) for name, data in self.files.items()}
            listing = [dict(type="file", path=n, size=size, oid=n) for n, size in sizes.items()]
            return httpx.Response(200, json=listing)
        if path.startswith("/api/"):
            if (commit := COMMITS.get(path.partition("/revision/")[2] or "main")) is None:
                return refusal(404, "RevisionNotFound")
            siblings = [{"rfilename": name} for name in self.files]
            return httpx.Response(200, json=dict(id="owner/name", sha=commit, siblings=siblings))
        commit, _, name = path.partition("/resolve/")[2].partition("/")
        headers = {"x-repo-commit": commit, "etag": hashlib.sha1(self.files[name]).hexdigest()}
        return httpx.Response(200, headers=headers, content=self.files[name])


def refusal(status, code=""):
    return httpx.Response(status, headers={"x-error-code": code})


def unplugged(request):
    raise httpx.ConnectError("Network is unreachable", request=request)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr("time.sleep", lambda _: None)
    usual, transport = utils._http._GLOBAL_CLIENT_FACTORY, httpx.MockTransport(server := Hub())
    huggingface_hub.set_client_factory(lambda: httpx.Client(transport=transport))
    yield server
    huggingface_hub.set_client_factory(usual)


def on_files(answer):
    return lambda request: answer(request) if "/resolve/" in request.url.path else None


def broken_proxy(request):
    raise httpx.ProxyError("403 Forbidden", request=request)


@pytest.mark.parametrize(
    ("name", "fault", "words"),
    [
        ("owner/other", None, "neither a folder here nor a public model there"),
        ("a/b/c", None, "neither a folder here nor a public model there"),
        ("owner/name@v9", None, "no such branch, tag or commit"),
        ("owner/name", on_files(lambda _: refusal(401, "GatedRepo")), "it is gated"),
        ("owner/name", unplugged, "nor cached, and the Hub cannot be reached"),
        ("owner/name", on_files(unplugged), "the Hub cannot be reached"),
        ("owner/name", lambda _: refusal(503), "the Hub answered 503"),
        ("owner/name", broken_proxy, "403 Forbidden (ProxyError)"),
    ],
)
def test_failures_end_with_one_line(name, fault, words, server, run):
    server.fault = fault or server.fault
    status, out, err = run("generate", name, "--prompt", "Hi")
    assert (status, out) == (1, "")
    assert err.splitlines()[-1].startswith(f"jquant: error: Cannot fetch {name!r}")
    assert words in err.splitlines()[-1]


def test_a_cached_model_needs_no_network(server, monkeypatch):
    folder = hub.weights_path("owner/name")
    server.fault = unplugged
    assert hub.weights_path("owner/name") == folder
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(OSError, match="nor cached, and HF_HUB_OFFLINE is set"):
        hub.weights_path("owner/other")


def test_a_conversion_fetches_the_other_files_and_no_other_weights(server):
    others = {"modules.json": b'[{"path": "2_Dense"}]', "2_Dense/model.safetensors": b"dense"}
    others |= {"vocab[1].txt": b"a"}
    server.files |= others | {"onnx/model.onnx": b"", ".gitattributes": b"", "tf_model.h5": b""}
    with pytest.warns(UserWarning, match=r"source: onnx/\. These"):
        assert hub.other_files("owner/name") == others
    assert not list(hub.weights_path("owner/name").rglob("*.onnx"))
    server.fault = unplugged
    with pytest.warns(UserWarning, match="Only those of its files that are cached"):
        assert hub.other_files("owner/name") == others


def test_a_revision_and_only_the_shards_that_the_index_names(server):
    server.files["part.safetensors"] = server.files.pop(old := "model-00001-of-00002.safetensors")
    server.files[INDEX] = server.files[INDEX].replace(old.encode(), b"part.safetensors")
    wanted = set(server.files)
    server.files |= {"model.fp16.safetensors": b"unused", "model/model.safetensors": b"unused"}
    folder = hub.weights_path("owner/name@other")
    assert folder.name == COMMITS["other"]
    assert {file.name for file in folder.rglob("*")} == wanted
    assert hub.model_config("owner/name@other") == json.loads(server.files["config.json"])


@pytest.mark.parametrize("quiet_seconds", [0, 60])
def test_bars_show_only_once_fetching_takes_a_while(quiet_seconds, server, monkeypatch, capsys):
    monkeypatch.setattr(hub, "_QUIET_SECONDS", quiet_seconds)
    monkeypatch.setitem(utils.tqdm.__init__.__globals__, "HF_HUB_DISABLE_PROGRESS_BARS", False)
    monkeypatch.setattr("sys.stderr.isatty", lambda: True)
    hub.weights_path("owner/name")
    shown = capsys.readouterr().err
    assert shown == "" if quiet_seconds else "Fetching" in shown

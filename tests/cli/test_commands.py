import json
import subprocess
import sys

import pytest

from jquant.bench import products, timing
from tests.tiny_models import save_tiny


@pytest.mark.hub
def test_a_real_model_from_the_hub_to_an_answer(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))

    def command(*args):
        program = [sys.executable, "-m", "jquant", *map(str, args)]
        return subprocess.run(program, capture_output=True, text=True, check=True)

    folder = tmp_path / "int4"
    assert "Quantizing" in command("quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", folder).stderr
    answer = command("generate", folder, "--prompt", "What is the capital of France?", "-n", 24)
    assert "Paris" in answer.stdout
    assert "tokens/s" in answer.stderr
    assert any((tmp_path / "cache" / "jquant").iterdir())

    # 30 blocks of width 576 at 4.5 bits, and the tied table at 6.5.
    nominal = (30 * 576 * (2 * 576 + 2 * 192 + 3 * 1536) * 4.5 + 49152 * 576 * 6.5) / 8
    assert nominal < (folder / "model.safetensors").stat().st_size < 1.01 * nominal
    assert (
        nominal < json.loads(command("inspect", folder, "--json").stdout)["bytes"] < 1.01 * nominal
    )


def test_quantize_and_inspect_agree(run, tmp_path):
    save_tiny(tmp_path / "float", tie_word_embeddings=True)
    status, out, _ = run(
        "quantize", tmp_path / "float", tmp_path / "out", "--quant", "NF4", "--json"
    )
    written = {row["name"]: (row["scheme"], row["bytes"]) for row in json.loads(out)["tensors"]}
    assert status == 0
    assert written["model.layers.1.self_attn.q_proj"] == ("nf4-g32-sym", 64 * 64 * 4.5 / 8)
    rows = json.loads(run("inspect", tmp_path / "out", "--json")[1])["tensors"]
    assert all(written[r["name"]] == (r["scheme"], r["bytes"]) for r in rows if r["scheme"])
    assert "tied to model.embed_tokens" in run("inspect", tmp_path / "out")[1]


@pytest.mark.parametrize(
    ("args", "status", "message"),
    [
        (["generate", "./nowhere", "-p", "Hi"], 1, "no folder or file ./nowhere"),
        (["generate", "float", "-p", "Hi", "--quant", "int44"], 1, "Did you mean 'int4'"),
        (["generate", "float", "-p", "Hi", "--quant", "rules.json"], 1, "rules.json"),
        (["generate", "float", "-p", "Hi"], 1, "no tokenizer.json"),
        (["generate", "float"], 2, "--prompt"),
        (["quantize", "float", "float"], 1, "left alone"),
        (["quantize", "float", "."], 1, "not a jquant checkpoint"),
        (["inspect", "."], 1, "model.safetensors"),
    ],
)
def test_errors_end_with_one_line(run, args, status, message, tmp_path, monkeypatch):
    save_tiny(tmp_path / "float")
    monkeypatch.chdir(tmp_path)
    code, out, err = run(*args)
    assert (code, out) == (status, "")
    assert message in err.splitlines()[-1]


def test_bench(run, tmp_path, monkeypatch):
    for module in timing, products:
        monkeypatch.setattr(module, "ROTATION_BYTES", 10_000)
    _, out, _ = run("bench", "--quant", "int4", "--size", 64, "--rows", 2, "--rounds", 1, "--json")
    (result,) = json.loads(out)["results"]
    assert (result["scheme"], result["rows"]) == ("int4", 2)
    assert min(result["fast_ms"], result["float32_ms"], result["read_ms"]) > 0
    save_tiny(tmp_path)
    assert "decode_tokens_per_second" in run("bench", tmp_path, "--rounds", 1)[1]

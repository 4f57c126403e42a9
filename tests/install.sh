#!/usr/bin/env bash
# Usage: tests/install.sh PYTHON [WHEEL_OR_URL]. By default it installs a new source archive.
set -euo pipefail
project=$(realpath "$(dirname "$0")/..")
home=$(mktemp -d)
trap 'rm -rf "$home"' EXIT
cd "$home"

"$1" -m venv env
export PATH="$home/env/bin:$PATH" XDG_CACHE_HOME="$home/cache"
export HF_HOME="${HF_HOME:-$HOME/.cache/huggingface}" UV_CACHE_DIR="$HOME/.cache/uv"
# uv splits a path of constraints at spaces, and the checkout's may have some.
cp "$project"/locks/{main,build}.txt .
pip install -q --constraint main.txt uv
export UV_CONSTRAINT=main.txt UV_BUILD_CONSTRAINT=build.txt
[ $# = 2 ] || uv build -q --sdist --python env --out-dir . "$project"
uv pip install -q --python env "${2:-$(echo ./jquant-*.tar.gz)}"

jquant quantize HuggingFaceTB/SmolLM2-135M-Instruct model --quant int8 >/dev/null
jquant inspect model --verify >/dev/null
jquant generate model --prompt "What is the capital of France?" -n 12 | tee answer
grep -q Paris answer
python - <<'END'
from importlib import metadata

import jquant.nnx

files = {str(file) for file in metadata.files("jquant")}
assert {f"{name}/py.typed" for name in ("jquant", "pallas_kernels", "torch_bridge")} <= files
assert any(file.endswith("LICENSE") for file in files)
assert not list(metadata.distributions(name="torch"))
END

#!/usr/bin/env bash
# Usage: tests/versions.sh PYTHON WHEEL OPTIONS
# Makes .venv-versions anew, an environment for tests whose versions `uv pip install OPTIONS` chooses.
set -euo pipefail
cd "$(dirname "$0")/.."
python=$1 wheel=$2 options=$3 env=.venv-versions

"$python" -m venv --clear $env
$env/bin/pip install -q uv
install() { $env/bin/uv pip install -q --python $env "$@"; }
# shellcheck disable=SC2086
install -r pyproject.toml --extra torch --extra gguf --extra plot $options
$env/bin/uv pip freeze -q --python $env >$env/chosen.txt
install --constraint $env/chosen.txt --group test-tools "$wheel"
grep -E '^(flax|jax|torch|transformers)==' $env/chosen.txt

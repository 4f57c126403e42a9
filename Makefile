# Each target sets up what it needs in .venv. PYTHON must be 3.11 or later.
PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin
CPP = $(wildcard jquant/cpu/*.cc jquant/cpu/core/* tests/cpu/*.cc)
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why is the sky blue?
DEMO = build/demo/$(notdir $(MODEL))-int4

.PHONY: demo test lint format bench test-install test-core test-sanitizers test-arm

demo: $(VENV)/installed
	@test -d $(DEMO) || $(BIN)/jquant quantize $(MODEL) $(DEMO) --quant int4
	$(BIN)/jquant generate $(DEMO) --prompt "$(PROMPT)"

test: $(VENV)/group-test
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n auto --dist loadfile $(ARGS)

# mypy needs torch. One pip at a time, even under -j.
lint: $(VENV)/group-test
	@$(MAKE) -s $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/group-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

bench: $(VENV)/group-bench
	mkdir -p build/benchmarks
	$(BIN)/python benchmarks/products.py | tee build/benchmarks/products.jsonl
	$(BIN)/python benchmarks/generation.py --transformers | tee build/benchmarks/generation.jsonl
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/plot.py build/benchmarks build/benchmarks/speed.png

# Uses a source archive outside the checkout, in a clean environment with no torch and no compiler.
test-install:
	CXX=false tests/install.sh $(PYTHON)

# The C++ core by itself. test-arm needs g++-aarch64-linux-gnu and qemu-user.
test-core: test-sanitizers test-arm
test-sanitizers: core-address core-thread
test-arm: core-arm

CORE_address = -DCMAKE_CXX_FLAGS="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
CORE_thread = -DCMAKE_CXX_FLAGS="-O1 -fsanitize=thread" -DJQUANT_ISAS=portable
CORE_arm = -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_FLAGS=-O2 \
	-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++
# ThreadSanitizer cannot cope with the address randomization of recent kernels.
RUN_thread = setarch -R
RUN_arm = qemu-aarch64 -cpu max -L /usr/aarch64-linux-gnu

core-%:
	cmake -S . -B build/core-$* --log-level=WARNING -DJQUANT_WERROR=ON $(CORE_$*)
	$(MAKE) -s -C build/core-$* check_core
	$(RUN_$*) build/core-$*/check_core

$(VENV)/installed: pyproject.toml CMakeLists.txt $(CPP)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q "pip>=25.1"
	$(BIN)/pip install -q -e .
	@touch $@

.PRECIOUS: $(VENV)/group-%
$(VENV)/group-%: $(VENV)/installed
	$(BIN)/pip install -q --group $*
	@touch $@

include gpu.mk

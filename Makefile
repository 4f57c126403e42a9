# Each target sets up what it needs in .venv, at the versions in locks/. PYTHON is 3.11 or later.
PYTHON ?= python3
VENV = .venv
BIN = $(VENV)/bin
LOCKS = locks/main.txt locks/build.txt
PINS = --constraint locks/main.txt --build-constraint locks/build.txt
CPP = $(wildcard jquant/cpu/*.cc jquant/cpu/core/* tests/cpu/*.cc)
MODEL ?= HuggingFaceTB/SmolLM2-360M-Instruct
PROMPT ?= Why is the sky blue?
DEMO = build/demo/$(notdir $(MODEL))-int4-quick

# Many tests start Python anew, which without bytecode would compile every import each time.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-quick lint format docs bench lock
.PHONY: test-floors test-latest test-install test-core test-sanitizers test-arm

demo: $(VENV)/installed
	@test -d $(DEMO) || $(BIN)/jquant quantize $(MODEL) $(DEMO) --quant int4 --calibrate quick
	$(BIN)/jquant generate $(DEMO) --prompt "$(PROMPT)"

# Most tests' time goes into compiling tiny programs, so XLA is told not to optimize its CPU code,
# and to use the older emitters of jaxlib 0.10, which take half as long. With every core busy,
# compiling a program in pieces only adds two fifths.
ONE_PIECE = --xla_cpu_parallel_codegen_split_count=1
UNOPTIMIZED = --xla_backend_optimization_level=0 $(ONE_PIECE)
QUICK_XLA = $(NO_EXTRAS) XLA_FLAGS="$(UNOPTIMIZED) $(OLD_EMITTERS)"
OLD_EMITTERS = $$(ls $(VENV)/lib/*/site-packages | grep -q ^jaxlib-0.10 \
	&& echo --xla_cpu_use_fusion_emitters=false)
# JAX would note a traceback for each op, and hash each program for a cache that has no folder.
NO_EXTRAS = JAX_TRACEBACK_IN_LOCATIONS_LIMIT=0 JAX_ENABLE_COMPILATION_CACHE=false
# Compiling makes small objects by the million. jemalloc, if it is installed, saves 5 to 10%.
JEMALLOC = $(wildcard /usr/lib/$(shell uname -m)-linux-gnu/libjemalloc.so.2)
TEST_ENV = OMP_NUM_THREADS=1 PYTHONPATH="$(CURDIR)/tests/startup$${PYTHONPATH:+:$$PYTHONPATH}" \
	$(JEMALLOC:%=LD_PRELOAD=%)
PYTEST = $(TEST_ENV) $(BIN)/pytest -q -n auto $(ARGS)
# Formats, the quantizer, the ops and their kernels, the transform, the Flax layers, and files.
CORE_TESTS = $(addprefix tests/,formats config quantizer array cpu params transform linen nnx \
	test_flax_layers.py test_golden.py)

# tests/conftest.py deals the tests to the two passes. ARGS may leave one with none, which gives 5.
test: $(VENV)/group-test
	$(QUICK_XLA) $(PYTEST) --xla quick --dist loadfile --no-loadscope-reorder || test $$? = 5
	XLA_FLAGS=$(ONE_PIECE) $(PYTEST) --xla optimized --dist worksteal || test $$? = 5

test-quick: $(VENV)/group-test
	$(QUICK_XLA) $(PYTEST) --dist loadfile $(CORE_TESTS)

# mypy needs torch. One pip at a time, even under -j.
lint: $(VENV)/group-test
	@$(MAKE) -s $(VENV)/group-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(BIN)/clang-format --dry-run --Werror $(CPP)

format: $(VENV)/group-lint
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

# The pages lie as in the checkout, so that their links hold in both.
docs: $(VENV)/group-docs
	rm -rf build/manual && mkdir -p build/manual/tests
	cp -R README.md LICENSE docs examples build/manual && cp tests/api.txt build/manual/tests
	$(BIN)/mkdocs build --strict

bench: $(VENV)/group-bench
	mkdir -p build/benchmarks
	$(BIN)/python benchmarks/products.py | tee build/benchmarks/products.jsonl
	$(BIN)/python benchmarks/generation.py --transformers | tee build/benchmarks/generation.jsonl
	$(BIN)/python benchmarks/startup.py
	$(BIN)/python benchmarks/plot.py build/benchmarks build/benchmarks/speed.png

# Uses a source archive outside the checkout, in a clean environment with no torch and no compiler.
test-install:
	CXX=false tests/install.sh $(PYTHON)

# Brings locks/ in line with pyproject.toml. Pins that still fit stay, unless ARGS=--upgrade.
# uv has its own environment, since .venv cannot be made while the two disagree.
LOCK = .venv-lock/bin/uv pip compile -q --universal --no-annotate \
	--custom-compile-command "make lock" $(ARGS)

lock:
	$(PYTHON) -m venv .venv-lock
	.venv-lock/bin/pip install -q uv
	$(LOCK) --python-version 3.11 -o locks/main.txt pyproject.toml \
		--group installers --group test --group lint --group docs
	$(LOCK) --python-version 3.11 -o locks/build.txt --group build
	$(LOCK) --python-version 3.12 -o locks/gpu-oldest.txt pyproject.toml --group gpu-oldest
	$(LOCK) --python-version 3.12 -o locks/gpu-newest.txt pyproject.toml --group gpu-newest

# Not in CI, as each torch is gigabytes: the oldest versions that pyproject.toml allows, a pair from
# between, and the newest. One wheel serves all three.
WITH_VERSIONS = tests/versions.sh $(1) dist/jquant-*.whl "$(2)" && $(MAKE) VENV=.venv-versions \
	-o .venv-versions/group-test test-quick ARGS='-m "not hub" tests/torch_bridge tests/test_saved.py'

test-floors: $(VENV)/group-installers
	$(BIN)/uv build -q --clear --python $(VENV)
	$(call WITH_VERSIONS,$(PYTHON),--resolution lowest-direct)
	$(call WITH_VERSIONS,$(PYTHON),torch==2.11.0 transformers==5.17.0)
	$(call WITH_VERSIONS,$(PYTHON_312),)

# Not in CI, as any release can break it. What a user's install gets today must import. Then the
# tests run on the newest jax and flax, even past pyproject.toml's bound, to show if it can move.
LATEST = VENV=.venv-latest PYTHON=$(PYTHON_312) PINS=

test-latest:
	rm -rf .venv-latest
	$(MAKE) $(LATEST) .venv-latest/group-test
	.venv-latest/bin/python -c "import jquant.nnx"
	.venv-latest/bin/pip install -q --upgrade jax flax
	$(MAKE) $(LATEST) test

# The C++ core by itself. test-arm needs g++-aarch64-linux-gnu and qemu-user.
test-core: test-sanitizers test-arm
test-sanitizers: core-address core-thread
test-arm: core-arm

CORE_address = -DCMAKE_CXX_FLAGS="-O0 -fsanitize=address,undefined -fno-sanitize-recover=all" \
	-DJQUANT_ISAS="portable;avx2;avx512"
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

# The pip of a new environment may be too old to know --build-constraint. Most of what it installs
# is never imported, so it is not compiled.
$(VENV)/installed: pyproject.toml $(LOCKS) CMakeLists.txt $(CPP)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q --constraint locks/main.txt pip
	$(BIN)/pip install -q --no-compile $(PINS) -e .
	@touch $@

.PRECIOUS: $(VENV)/group-%
$(VENV)/group-%: $(VENV)/installed
	$(BIN)/pip install -q --no-compile $(PINS) --group $*
	@touch $@

include gpu.mk

# The GPU kernels. `gpu-check` and `gpu-tune` need a card, and use GPU_PYTHON as it is.
GPU_PYTHON ?= python3
GPU_TARGETS = sm_80 sm_89 sm_90 sm_100 sm_120

# The kernels need Python 3.12. A pyenv shim is on PATH even where it does not work.
PYTHON_312 ?= $(shell python3.12 -c 'import sys; print(sys.executable)' 2>/dev/null \
	|| echo "$$(pyenv prefix 3.12)/bin/python")
WITHOUT_CARD = JAX_PLATFORMS=cpu $(TEST_ENV)

.PHONY: gpu-check gpu-tune gpu-counts gpu-compile-all test-gpu

gpu-check:
	$(GPU_PYTHON) -m benchmarks.gpu_check $(ARGS)

gpu-tune:
	$(GPU_PYTHON) -m benchmarks.gpu_tune $(ARGS)

test-gpu:
	$(MAKE) -j2 test-gpu-oldest test-gpu-newest

# The interpreter's time goes into compiling, so XLA is told not to optimize its CPU code.
test-gpu-%: .venv-gpu-%/ready
	$(WITHOUT_CARD) $(NO_EXTRAS) XLA_FLAGS="$(UNOPTIMIZED)" \
		.venv-gpu-$*/bin/python -m pytest -q -p no:cacheprovider tests/gpu

gpu-counts: .venv-gpu-oldest/ready
	$(WITHOUT_CARD) .venv-gpu-oldest/bin/python -m tests.gpu.counts

gpu-compile-all: $(GPU_TARGETS:%=gpu-compile-%)

gpu-compile-sm_%: .venv-gpu-oldest/ready
	$(WITHOUT_CARD) .venv-gpu-oldest/bin/python -m tests.gpu.variants sm_$* $(ARGS)

# jquant itself is imported from the checkout, so nothing is built.
.PRECIOUS: .venv-gpu-%/ready
.venv-gpu-%/ready: locks/gpu-%.txt
	$(PYTHON_312) -m venv $(@D)
	$(@D)/bin/pip install -q --constraint locks/main.txt uv
	$(@D)/bin/uv pip install -q --python $(@D) -r $<
	touch $@

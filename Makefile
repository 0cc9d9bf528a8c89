# Every target sets up what it needs. PYTHON chooses the interpreter for new environments.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
TORCH ?= 2.13.0
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard native/*)

.PHONY: demo test lint bench publish docs interop older vision sanitize clean

demo: $(VENV)/.examples
	$(BIN)/python examples/sequence_classifier.py

test: lint
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# ONLY="dense sequences" runs some workloads. torchvision needs the newer torch.
bench: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/python -m benchmarks $(ONLY)

publish: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/python -m benchmarks.publish

docs: $(VENV)/.docs
	$(BIN)/mkdocs build --strict

# The readers against Paddle's own, and the NumPy loader feeding Paddle and JAX, with no torch.
interop:
	test -x .venv-interop/bin/pip || $(PYTHON) -m venv .venv-interop
	.venv-interop/bin/pip install -q -e '.[interop]'
	.venv-interop/bin/pytest interop

# The summaries' tests, against releases of their libraries that are about a year old.
OLDER := transformers==4.57.3 datasets==4.4.1 tokenizers==0.22.1 h5py==3.15.1 \
	huggingface_hub==0.36.2 dill==0.4.0 multiprocess==0.70.18 httpx httpcore h11 anyio
older: $(VENV)/.dev
	test -d build/older || $(BIN)/pip install -q --no-deps --target build/older $(OLDER)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=build/older $(BIN)/pytest -p timeout -p xdist -n 2 tests/torch/pipelines

# The summaries' tests with torchvision, which needs the benchmarks' torch.
vision: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/pytest tests/torch/pipelines

# The kernel's tests, against a build with AddressSanitizer and UndefinedBehaviorSanitizer.
sanitize:
	$(PYTHON) -m venv build/sanitize
	build/sanitize/bin/pip install -q -c constraints.txt -Ccmake.define.BATCHLINE_SANITIZE=ON \
		. hypothesis pytest pytest-timeout
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		build/sanitize/bin/pytest --capture=sys tests/test_kernels.py tests/test_pixels.py

clean:
	rm -rf $(VENV) $(BENCH_VENV) .venv-interop build dist site

$(VENV)/.examples $(VENV)/.dev $(VENV)/.docs: $(VENV)/.%: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch==$(TORCH) -e '.[$*]'
	touch $@

$(BENCH_VENV)/.bench: $(BUILD_INPUTS)
	test -x $(BENCH_VENV)/bin/pip || $(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q -c constraints.txt torch==2.14.1 torchvision==0.29.1 -e '.[bench]'
	touch $@

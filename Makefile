# Every target sets up what it needs. PYTHON chooses the interpreter for new environments.
PYTHON ?= python3
VENV ?= .venv
BENCH_VENV ?= .venv-bench
OLDEST_VENV ?= .venv-oldest
OLDEST_PYTHON ?= python3.11
TORCH ?= 2.13.0
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml constraints.txt CMakeLists.txt $(wildcard native/*)
KERNEL_TESTS := tests/test_kernels.py tests/test_pixels.py

.PHONY: demo test lint bench publish docs interop oldest oldest-trainer vision sanitize arm clean

demo: $(VENV)/.examples
	$(BIN)/python examples/sequence_classifier.py

test: lint build/.seaweedfs
	$(BIN)/pytest -n 2 --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

# ONLY="dense sequences" runs some workloads. torchvision needs the newer torch.
bench: $(BENCH_VENV)/.bench build/.seaweedfs build/streaming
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

# The lowest versions that are supported. They have wheels only for Python 3.11 and 3.12.
OLDEST_TESTS ?= tests/files tests/platforms tests/shards tests/sources tests/torch \
	tests/test_generators.py $(KERNEL_TESTS)
oldest: $(OLDEST_VENV)/.oldest
	$(OLDEST_VENV)/bin/pytest -n 2 --dist worksteal $(OLDEST_TESTS)

# transformers resumes only from torch 2.6 on, so its oldest release is also tested on today's torch.
OLDEST_TRAINER := $(shell grep -E '^(accelerate|tokenizers|transformers)==' requirements-oldest.txt) \
	datasets==4.4.1 dill==0.4.0 huggingface_hub==0.36.2 multiprocess==0.70.18 anyio h11 httpcore httpx
oldest-trainer: $(VENV)/.dev
	$(BIN)/pip install -q --no-deps --upgrade --target build/oldest-trainer $(OLDEST_TRAINER)
	PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 PYTHONPATH=$(abspath build/oldest-trainer) \
		$(BIN)/pytest -p timeout tests/torch/test_transformers.py

# The summaries' tests with a current torchvision, which needs the benchmarks' torch.
vision: $(BENCH_VENV)/.bench
	$(BENCH_VENV)/bin/pytest tests/torch/pipelines

# The kernel's tests, against a build with AddressSanitizer and UndefinedBehaviorSanitizer.
sanitize:
	$(PYTHON) -m venv build/sanitize
	build/sanitize/bin/pip install -q -c constraints.txt -Ccmake.define.BATCHLINE_SANITIZE=ON \
		. hypothesis pytest pytest-timeout
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
		ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
		build/sanitize/bin/pytest --capture=sys $(KERNEL_TESTS)

# The kernel's tests on 64-bit Arm, emulated. On Debian 12: apt install g++-aarch64-linux-gnu mmdebstrap qemu-user
ARM := $(abspath build/arm)
arm: $(ARM)/.root
	rm -rf $(ARM)/src && cp -r src $(ARM)/src
	cd $(ARM)/site && aarch64-linux-gnu-g++ -std=c++17 -O3 -DNDEBUG -fPIC -shared \
		-fno-strict-aliasing -fvisibility=hidden \
		-I../root/usr/include/python3.11 -idirafter ../root/usr/include -Inumpy/_core/include \
		-Inanobind/include -Inanobind/ext/robin_map/include nanobind/src/nb_combined.cpp \
		$(abspath $(wildcard native/*.cpp)) -o ../src/batchline/_native.so
	PYTHONPATH=$(ARM)/src:$(ARM)/site qemu-aarch64 -L $(ARM)/root $(ARM)/root/usr/bin/python3.11 \
		-m pytest $(KERNEL_TESTS)

clean:
	rm -rf $(VENV) $(BENCH_VENV) $(OLDEST_VENV) .venv-interop build dist site

$(VENV)/.examples $(VENV)/.dev $(VENV)/.docs: $(VENV)/.%: $(BUILD_INPUTS)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -c constraints.txt torch==$(TORCH) -e '.[$*]'
	touch $@

$(BENCH_VENV)/.bench: $(BUILD_INPUTS)
	test -x $(BENCH_VENV)/bin/pip || $(PYTHON) -m venv $(BENCH_VENV)
	$(BENCH_VENV)/bin/pip install -q -c constraints.txt torch==2.14.1 torchvision==0.29.1 -e '.[bench]'
	touch $@

$(OLDEST_VENV)/.oldest: requirements-oldest.txt $(BUILD_INPUTS)
	test -x $(OLDEST_VENV)/bin/pip || $(OLDEST_PYTHON) -m venv $(OLDEST_VENV)
	$(OLDEST_VENV)/bin/pip install -q -r requirements-oldest.txt -e '.[torch]'
	touch $@

build/streaming: benchmarks/requirements-streaming.txt | $(BENCH_VENV)/.bench
	rm -rf $@
	$(BENCH_VENV)/bin/pip install -q --no-deps --target $@ -r $<

# The S3 server of tests and benchmarks. Where it cannot be installed, they use moto.
build/.seaweedfs:
	mkdir -p build
	micromamba create -q -y -p $(abspath build/seaweedfs) -c conda-forge seaweedfs=4.18 \
		|| { rm -rf build/seaweedfs; echo "SeaweedFS is not installed, so moto stands in."; }
	touch $@

$(ARM)/.root: constraints.txt
	rm -rf $(ARM) && mkdir -p $(ARM)
	mmdebstrap --quiet --variant=extract --arch=arm64 --include=python3,libpython3-dev,libstdc++6 \
		bookworm $(ARM)/root
	$(PYTHON) -m pip install -q -c constraints.txt --target $(ARM)/site --only-binary :all: \
		--python-version 3.11 --platform manylinux_2_28_aarch64 --platform manylinux2014_aarch64 \
		hypothesis nanobind numpy pillow pytest pytest-timeout
	touch $@

PYTHON ?= python3
VENV ?= .venv
# The release that is tested by default. The package itself takes any from 2.11 on.
TORCH ?= torch==2.13.0
BIN := $(VENV)/bin
READY := $(VENV)/.ready
TOOLS := build/tools/bin/python-zig
WORKERS ?= 2
# Workers share the cores, so each has one thread. Where a test asks for more, idle ones must sleep and not spin.
PYTEST = OMP_NUM_THREADS=1 OMP_WAIT_POLICY=passive $(1)/bin/python -m pytest --numprocesses $(WORKERS) --dist loadfile
# `make kernels` builds the libraries once for every environment, so pip need not.
PACKAGE = --config-settings cmake.define.LEVELS=none --editable ".[dev]"
# Many tests start a process, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE
CMAKE = $(firstword $(wildcard $(BIN)/cmake) cmake)

.PHONY: setup kernels wheel wheels demo test test-slow test-parity test-arm lint test-oldest test-triton matrix census gpu-check

setup: $(READY)
	@$(MAKE) --no-print-directory kernels

# Compiles what has changed into src/, where every environment finds it. LEVELS=avx2 builds that instruction set alone.
kernels:
	@$(CMAKE) -S . -B build/kernels -DLEVELS="$(LEVELS)" -DCMAKE_RULE_MESSAGES=OFF --log-level=WARNING >/dev/null
	@$(CMAKE) --build build/kernels --parallel $(WORKERS) -- --no-print-directory
	@$(CMAKE) --install build/kernels >/dev/null

# From the source package, so that a file missing there shows. auditwheel gives it the oldest tag that it has earned.
wheel: $(TOOLS)
	rm -rf build/wheel
	SKBUILD_CMAKE_DEFINE=REQUIRE_KERNELS=ON build/tools/bin/python -m build --outdir build/wheel
	PATH="$(CURDIR)/build/tools/bin:$$PATH" auditwheel repair --wheel-dir dist build/wheel/*.whl

wheels: wheel wheel-macos wheel-windows

# These are cross-compiled, so one Linux machine builds all three.
wheel-macos: TAG = macosx-14.0-arm64
wheel-windows: TAG = win-amd64
wheel-%: $(TOOLS)
	PATH="$(CURDIR)/build/tools/bin:$$PATH" _PYTHON_HOST_PLATFORM=$(TAG) python -m build --wheel --outdir dist \
		-Ccmake.define.REQUIRE_KERNELS=ON -Ccmake.define.CMAKE_TOOLCHAIN_FILE=$(CURDIR)/cmake/$*.cmake

$(TOOLS):
	$(PYTHON) -m venv build/tools
	build/tools/bin/pip install --quiet build auditwheel patchelf ziglang

$(READY): pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet "$(TORCH)" $(PACKAGE)
	touch $@

demo: setup
	rm -rf out/demo
	$(BIN)/shardwright finetune examples/talk --model openai/whisper-tiny --device cpu --tp 2 --steps 4 --batch-size 2 --output out/demo
	$(BIN)/shardwright transcribe examples/talk/talk.ogg --model out/demo --output-format srt

test: setup
	$(call PYTEST,$(VENV))

test-slow: setup
	$(BIN)/python -m pytest -m slow

# The comparisons with the stock model that `make test` leaves out.
test-parity: setup
	$(call PYTEST,$(VENV)) -m "parity and slow and not gpu"

# Needs Debian's g++-aarch64-linux-gnu and qemu-user.
test-arm: $(READY)
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/python -m pytest -m emulated tests/speech/kernels

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/win32

census: $(READY)
	$(BIN)/python benchmarks/census.py --workers $(WORKERS) --table docs/reference/model-types.md

# Uses the Python that is active, and installs nothing.
gpu-check:
	$(PYTHON) benchmarks/gpu_check.py $(PARTS)

# Triton's interpreter runs the GPU kernels on a CPU. It stays out of site-packages, where torch would import it.
test-triton: setup
	test -d $(VENV)/triton || $(BIN)/python -m pip install --quiet --no-deps --target $(VENV)/triton triton==3.7.1
	PYTHONPATH=$(VENV)/triton $(BIN)/python -m pytest tests/speech/kernels/gpu

# Each of these gets an environment of its own. All but the first are TORCH_TRANSFORMERS.
MATRIX ?= floors 2.11.0_5.17.0 2.14.1_newest
MATRIX_TESTS ?= $(addprefix tests/parallel/,step checkpoint rewrite derive) tests/speech/engine tests/speech/whisper tests/test_stored.py

.PRECIOUS: .venv-%/.ready
.venv-%/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==$(firstword $(subst _, ,$*)) \
		$(subst ==newest,,transformers==$(lastword $(subst _, ,$*))) $(PACKAGE)
	touch $@

# Every library at the oldest release that pyproject.toml allows. That torch's Triton cannot interpret with NumPy 2.4.
.venv-floors/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	grep -v '^requires' $< | grep -oE '[a-z_-]+>=[0-9.]+' | sed 's/>=/==/' > $(@D)/floors.txt
	$(@D)/bin/python -m pip install --quiet --constraint $(@D)/floors.txt "numpy<2.4" $(PACKAGE)
	touch $@

test-on-floors: MATRIX_TESTS = tests
test-on-%: .venv-%/.ready setup
	$(call PYTEST,.venv-$*) $(MATRIX_TESTS)

matrix: $(addprefix test-on-,$(MATRIX))

# The oldest transformers goes in front of the installed one, which is quicker than another environment.
# Its older huggingface_hub lacks the pytest plugin that the installed one declares.
test-oldest: setup
	test -d $(VENV)/oldest || $(BIN)/python -m pip install --quiet --no-warn-conflicts --target $(VENV)/oldest \
		"transformers[hub-kernels]==5.0.0"
	PYTHONPATH=$(abspath $(VENV))/oldest $(call PYTEST,$(VENV)) -p no:huggingface_hub -m quick

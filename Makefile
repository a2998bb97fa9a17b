# Each target installs what it needs into $(VENV), with the Python that .python-version names or
# with PYTHON if that is set. The GPU targets install nothing, because they must work offline.
VENV ?= .venv
BIN := $(VENV)/bin
BUILD_INPUTS := pyproject.toml CMakeLists.txt $(wildcard kernels/*)
PARALLEL_OPTIONS := --numprocesses auto --maxprocesses 8 --dist loadfile
export PYTHON

.PHONY: demo test test-slow test-all test-oldest lint gpu-check gpu-rehearsal FORCE
.NOTPARALLEL:

demo: $(VENV)/.has-train
	$(BIN)/edgevid demo

# tests/gpu replaces the CUDA driver and sets Triton's mode for its process, so it runs separately.
test: $(VENV)/.has-dev
	$(BIN)/pytest $(PARALLEL_OPTIONS) -m "not slow"
	$(BIN)/pytest $(PARALLEL_OPTIONS) -m "not slow" tests/gpu

test-slow: $(VENV)/.has-dev
	$(BIN)/pytest $(PARALLEL_OPTIONS) -m slow
	$(BIN)/pytest $(PARALLEL_OPTIONS) -m slow tests/gpu

test-all: test test-slow

lint: $(VENV)/.has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The runtime on the oldest supported Python, numpy and PyAV, with no torch. As for a real device,
# its models are exported in another environment.
OLDEST_PYTHON ?= $(firstword $(wildcard build/pythons/3.10/bin/python) python3.10)
OLDEST_VENV := build/oldest
RUNTIME_TESTS := tests/delivery tests/live tests/video tests/formats/test_bundles.py \
	tests/events/test_background.py tests/events/test_tracker.py tests/kernels/test_backbone.py \
	tests/kernels/test_preprocess.py tests/flow/test_motion.py tests/datasets \
	tests/test_bundle.py tests/test_stream.py tests/test_threads.py tests/test_time_rules.py \
	tests/test_doctor.py tests/test_onnxruntime_guard.py

test-oldest: $(VENV)/.has-dev $(OLDEST_VENV)/.has-oldest
	$(BIN)/python -m tests.model_cache $(OLDEST_VENV)/models
	$(OLDEST_VENV)/bin/pytest $(PARALLEL_OPTIONS) -m "not slow and not needs_torch" \
		--model-cache=$(OLDEST_VENV)/models $(RUNTIME_TESTS)

GPU_PYTHON = $(if $(wildcard $(VENV)/.has-dev),$(BIN)/python,$(SYSTEM_PYTHON))
SYSTEM_PYTHON = "$$(PYTHON='$(or $(PYTHON),python3)' sh .ci/find-python)"

gpu-check:
	$(GPU_PYTHON) bench/gpu_check.py

gpu-rehearsal:
	$(GPU_PYTHON) bench/gpu_check.py --rehearse

# These two recipes always run, and modify their target only when they replace the environment.
$(VENV)/pyvenv.cfg: FORCE
	@.ci/create-venv $(VENV)

$(OLDEST_VENV)/pyvenv.cfg: FORCE
	@PYTHON=$(OLDEST_PYTHON) .ci/create-venv $(OLDEST_VENV)

$(VENV)/.has-%: $(VENV)/pyvenv.cfg $(BUILD_INPUTS)
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@

$(OLDEST_VENV)/.has-oldest: $(OLDEST_VENV)/pyvenv.cfg $(BUILD_INPUTS)
	$(OLDEST_VENV)/bin/pip install --quiet --editable ".[test]" "numpy==1.24.*" "av==17.1.*"
	touch $@

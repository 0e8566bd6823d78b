# Each target sets up what it needs in .venv. Only Python 3.11+ and make are required.
PYTHON ?= python3
BIN := .venv/bin
# The exporters get an environment of their own: they are large, and need another release of tokenizers.
PRETRAINED ?= .venv-pretrained
INSTALL := $(BIN)/pip install --quiet --no-compile --constraint constraints.txt
# Tests start many processes, and each would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: bench-accuracy bench-pipelines bench-generation test-aarch64 pytest test-gpu bench-gpu test-tensorflow test-pretrained bench fuzz test-installation demo test lint test-slow test-browser

demo: .venv/demo.stamp
	$(BIN)/python examples/search.py

test: .venv/test.stamp
	$(MAKE) --jobs=2 lint pytest

pytest: .venv/test.stamp
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal

lint: .venv/test.stamp
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

test-slow: .venv/test.stamp
	$(BIN)/pytest --quiet --numprocesses auto --dist worksteal -m slow

# Needs Chromium or Chrome on the PATH.
test-browser: .venv/test.stamp
	$(INSTALL) --group browser
	$(BIN)/pytest --quiet -m browser tests/serving

# Set PYTHONS to a list of interpreters to try more than one.
test-installation: .venv/test.stamp
	$(BIN)/pytest --quiet -m installation tests/test_installation.py

test-aarch64: | .venv/pip.stamp
	PYTHON=$(BIN)/python tests/backends/cpu/under_qemu.sh --quiet tests/backends/cpu/products tests/backends/cpu/windows \
		tests/backends/cpu/test_weights.py

# These two need an NVIDIA GPU, with a driver for CUDA 13.
test-gpu: .venv/test.stamp
	$(INSTALL) --editable ".[cuda]"
	$(BIN)/pytest --quiet --numprocesses auto -m gpu tests/backends

bench-gpu: | .venv/pip.stamp
	$(BIN)/pip install --quiet --editable ".[cuda]" "jax[cuda13]" torch
	$(BIN)/python -m benchmarks.gpu

fuzz: .venv/test.stamp
	$(INSTALL) --group fuzz
	$(BIN)/python -m tests.fuzzing 600

bench: .venv/bench.stamp $(PRETRAINED)/pretrained.stamp .venv-tensorflow/stamp
	$(BIN)/python -m benchmarks.cpu --exporter $(PRETRAINED)/bin/python --chart docs/performance.svg
	$(BIN)/python -m benchmarks.layers --exporter $(PRETRAINED)/bin/python
	$(BIN)/python -m benchmarks.ops
	$(BIN)/python -m benchmarks.trees
	$(BIN)/python -m benchmarks.startup
	$(BIN)/python -m benchmarks.tensorflow_import
	$(BIN)/python -m benchmarks.jax_import

bench-accuracy: .venv/bench.stamp $(PRETRAINED)/pretrained.stamp
	$(BIN)/python -m benchmarks.accuracy --exporter $(PRETRAINED)/bin/python

bench-pipelines: .venv/test.stamp .venv/bench.stamp
	for name in control_flow in_place guards scheduling serving serving_text batch; do \
		$(BIN)/python -m benchmarks.$$name || exit; \
	done

test-pretrained: $(PRETRAINED)/pretrained.stamp
	$(PRETRAINED)/bin/pytest --quiet -m pretrained tests/importers/onnx/exported tests/importers/test_torch_modules.py \
		tests/examples/test_generate.py

# llama.cpp is built here, for this processor, which takes some minutes.
bench-generation: .venv/bench.stamp $(PRETRAINED)/pretrained.stamp
	$(INSTALL) --no-binary llama-cpp-python --group llama
	$(BIN)/python -m benchmarks.generation --exporter $(PRETRAINED)/bin/python

$(PRETRAINED)/pretrained.stamp: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(PRETRAINED)
	$(PRETRAINED)/bin/pip install --quiet "pip>=25.1"
	grep -v '^tokenizers==' constraints.txt > $(PRETRAINED)/constraints.txt
	$(PRETRAINED)/bin/pip install --quiet --constraint $(PRETRAINED)/constraints.txt --editable ".[onnx,images,batch,serve]" --group pretrained
	touch $@

# TensorFlow pins its own protobuf and ml_dtypes, so it gets an environment of its own.
test-tensorflow: .venv-tensorflow/stamp
	.venv-tensorflow/bin/pytest --quiet -m tensorflow tests/importers/tensorflow tests/importers/tflite \
		tests/importers/stablehlo tests/serving/test_tf_serving_api.py

# The last two packages ask for the GPU build of TensorFlow, which they don't need.
.venv-tensorflow/stamp: pyproject.toml
	$(PYTHON) -m venv .venv-tensorflow
	.venv-tensorflow/bin/pip install --quiet "pip>=25.1"
	.venv-tensorflow/bin/pip install --quiet --editable ".[tensorflow,images,serve,batch]" --group tensorflow
	.venv-tensorflow/bin/pip install --quiet --no-deps tensorflow-serving-api==2.21.0 tf-keras==2.22.0
	touch $@

.venv/pip.stamp:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet "pip>=25.1"
	touch $@

.venv/demo.stamp: pyproject.toml constraints.txt | .venv/pip.stamp
	$(INSTALL) --editable ".[onnx]" --group demo
	touch $@

.venv/test.stamp: pyproject.toml constraints.txt | .venv/pip.stamp
	$(INSTALL) --editable ".[all]" --group test
	touch $@

.venv/bench.stamp: pyproject.toml constraints.txt | .venv/pip.stamp
	$(INSTALL) --editable ".[onnx]" --group bench
	touch $@

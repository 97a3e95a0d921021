PYTHON ?= python3
BIN := .venv/bin
GPU := .venv/gpu-compiler
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo figures test test-slow lint oracle gpu-compiler h100 accelerator-check

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	$(BIN)/python -m compileall -q specjax retention launch
	touch $@

# PyTorch, for the tests and benchmarks that compare us with transformers.
oracle: install
	$(PIP) --editable '.[oracle]'

# XLA's compiler for NVIDIA's cards, which runs without one. It stays out of the environment.
gpu-compiler: $(GPU)/installed

$(GPU)/installed: .venv/installed
	version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)') && \
	$(PIP) --no-deps --upgrade --target $(GPU) jax-cuda13-pjrt==$$version \
	  jax-cuda13-plugin==$$version 'nvidia-cuda-nvcc<14' 'nvidia-nvvm<14'
	touch $@

h100: gpu-compiler
	PYTHONPATH=$(GPU) XLA_FLAGS=--xla_gpu_cuda_data_dir=$(GPU)/nvidia/cu13 JAX_PLATFORMS=cpu \
	  $(BIN)/python benchmarks/h100.py $(FLAGS)

# For a machine with a card, and with JAX for it in $(PYTHON). It installs nothing.
accelerator-check:
	PYTHONPATH=.$${PYTHONPATH:+:$$PYTHONPATH} $(PYTHON) benchmarks/accelerator.py $(FLAGS)

demo: install
	$(BIN)/specjax generate --prompt='Write a Python function that checks whether a number is prime.'
	$(BIN)/specjax eval --prompts=examples --limit=3 --max_new_tokens=128
	$(BIN)/retention optimize
	$(BIN)/specjax study --flagfile=study_demo --output=runs/demo

# Every figure of the manual, or those of ONLY=NAME,NAME. BUILD_NOTES.md says what they need.
figures: install
	$(BIN)/python benchmarks/figures.py --only=$(ONLY)

test: install
	$(PYTEST) -m 'not slow'

# Killed processes, several devices, every recipe's conformance, and other long sweeps.
test-slow: install
	$(PYTEST) -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

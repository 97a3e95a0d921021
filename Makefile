PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/python -m pytest --numprocesses=2 --dist=loadfile

.PHONY: install demo test test-slow lint oracle

install: .venv/installed

.venv/installed: setup.cfg constraints.txt
	$(PYTHON) -m venv .venv
	$(PIP) --editable '.[dev]'
	$(BIN)/python -m compileall -q specjax retention launch
	touch $@

# PyTorch, for the tests and benchmarks that compare us with transformers.
oracle: install
	$(PIP) --editable '.[oracle]'

demo: install
	$(BIN)/specjax generate --prompt='Write a Python function that checks whether a number is prime.'
	$(BIN)/specjax eval --prompts=examples --limit=3 --max_new_tokens=128
	$(BIN)/retention optimize
	$(BIN)/specjax study --flagfile=study_demo --output=runs/demo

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

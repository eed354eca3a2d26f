PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable

.PHONY: train test test-all lint bench rename

train: .venv/.base  ## make train ARGS="model=cnn"
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

test-all: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/.bench  ## make bench ARGS="--device cuda"
	$(BIN)/python -m benchmarks $(ARGS)

rename:  ## make rename NAME=my_project
	$(PYTHON) scripts/rename.py $(NAME)

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[dev,optuna,joblib,submitit,mlflow,wandb]"
	touch $@

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[bench]"
	touch $@

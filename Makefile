PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
TESTED := ".[dev,optuna,joblib,submitit,mlflow,wandb,huggingface,timm,onnx]"
FLOORS := .venv-floors

.PHONY: train test test-all test-floors lint bench rename

train: .venv/.base  ## make train ARGS="model=cnn"
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

test-all: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-floors: $(FLOORS)/.installed  ## needs Python 3.11: some floors have no wheels for later ones
	$(FLOORS)/bin/tensorboard --version
	$(FLOORS)/bin/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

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
	$(INSTALL) $(TESTED)
	touch $@

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[bench]"
	touch $@

# Each "name>=version" in pyproject.toml becomes a pin. The rest is as new as the pins allow,
# setuptools too: the one that comes with Python would hide a need for pkg_resources.
$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear --upgrade-deps $(FLOORS)
	grep -oE '"[[:alpha:]][[:alnum:]_.-]* *>= *[0-9.]+' $< | tr -d '"' | tr '>' = > $(FLOORS)/pins.txt
	$(FLOORS)/bin/python -m pip install --quiet --constraint $(FLOORS)/pins.txt \
		--build-constraint $(FLOORS)/pins.txt --editable $(TESTED)
	touch $@

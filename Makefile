PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt --editable
# Every group of optional dependencies but that of the benchmarks.
TESTED = ".[$(shell $(PYTHON) -c 'import tomllib; \
	groups = tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]; \
	print(*groups.keys() - {"bench"}, sep=",")')]"
FLOORS := .venv-floors
LATEST := .venv-latest

.PHONY: train test test-all test-floors test-latest lint rename slim update

train: .venv/.base  ## make train ARGS="model=cnn"
	$(BIN)/python train.py $(ARGS)

test: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

test-all: .venv/.dev
	$(BIN)/python -m pytest --numprocesses 2 $(ARGS)

test-floors: $(FLOORS)/.installed  ## needs Python 3.11: some floors have no wheels for later ones
	$(FLOORS)/bin/tensorboard --version
	$(FLOORS)/bin/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

test-latest:  ## with the newest versions that pyproject.toml allows
	test -d $(LATEST) || $(PYTHON) -m venv $(LATEST)
	$(LATEST)/bin/python -m pip install --quiet --upgrade --upgrade-strategy eager --editable $(TESTED)
	$(LATEST)/bin/python -m pytest --numprocesses 2 -m "not slow" $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

rename:  ## make rename NAME=my_lab
	@$(PYTHON) scripts/rename.py $(NAME)

slim:  ## make slim KEEP="check report"
	@$(PYTHON) scripts/slim.py $(KEEP)

update:  ## make update UPSTREAM=URL_OR_PATH; RESTORE="gan gpt" brings deleted extras back
	@$(PYTHON) scripts/update.py "$(UPSTREAM)" $(RESTORE)

-include benchmarks/rules.mk

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.base: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) .
	touch $@

.venv/.dev: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) $(TESTED)
	touch $@

# Each "name>=version" in pyproject.toml becomes a pin. The rest is as new as the pins allow,
# setuptools too: the one that comes with Python would hide a need for pkg_resources.
$(FLOORS)/.installed: pyproject.toml
	$(PYTHON) -m venv --clear --upgrade-deps $(FLOORS)
	grep -oE '"[[:alpha:]][[:alnum:]_.-]* *>= *[0-9.]+' $< | tr -d '"' | tr '>' = > $(FLOORS)/pins.txt
	$(FLOORS)/bin/python -m pip install --quiet --constraint $(FLOORS)/pins.txt \
		--build-constraint $(FLOORS)/pins.txt --editable $(TESTED)
	touch $@

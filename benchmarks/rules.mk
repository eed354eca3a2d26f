.PHONY: bench

bench: .venv/.bench  ## make bench ARGS="--device cuda"
	$(BIN)/python -m benchmarks $(ARGS)

.venv/.bench: pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) ".[bench]"
	touch $@

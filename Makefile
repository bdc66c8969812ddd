PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test test-fast lint docs notebooks benchmark

demo: $(VENV)/with-core
	$(BIN)/python -m vbjax.demo

test: $(VENV)/with-test
	$(BIN)/pytest -n 2 --dist loadfile

test-fast: $(VENV)/with-test
	$(BIN)/pytest -n 2 --dist loadfile -r fE --fast -m "not heavy" tests \
		-k "not (contracts or test_package or test_parallel or test_publication or BART)"

lint: $(VENV)/with-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: $(VENV)/with-docs
	$(BIN)/mkdocs build

notebooks: $(VENV)/with-notebooks
	PATH="$(abspath $(BIN)):$$PATH" $(BIN)/jupyter execute notebooks/*.ipynb

# These two variables, where set, slow the peers down.
benchmark: $(VENV)/with-benchmark
	for name in compilation timing tables counterfactuals default_counterfactual study_designs counterfactual_speed speed accuracy inflation var nuts batches splines variational shrinkage factors topics; do \
		env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/python -m benchmarks.$$name || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/with-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".$(if $(filter core,$*),,[$*])"
	touch $@

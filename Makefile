PYTHON ?= python3
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test lint benchmark install

run: install
	$(BIN)/fedekd run

test: install
	$(BIN)/pytest -q

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install .venv/fluke
	$(BIN)/python benchmarks/speed.py

install: .venv/installed

# fluke's many dependencies go in an environment of their own, which borrows torch from ours.
.venv/fluke: | install
	$(PYTHON) -m venv $@
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo $@/lib/python*/site-packages)/fedekd.pth
	$@/bin/pip install --quiet fluke-fl==0.8.1

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

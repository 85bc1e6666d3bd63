PYTHON ?= python3
BIN := .venv/bin
STUDIES ?= gate plus paper paper-controls ablations encoders
export PATH := $(CURDIR)/$(BIN):$(PATH)

.PHONY: run test mutants lint benchmark results install

run: install
	$(BIN)/fedekd run

test: install
	$(BIN)/pytest -q -n auto --maxprocesses 4 --dist worksteal

# Changes the maths one token at a time, and lists each change that no test notices.
# A stopped run goes on where it was. ONLY='fedekd_app.privacy.*' takes one part.
mutants: install
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt mutmut==3.10.0
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(BIN)/mutmut run $(if $(ONLY),'$(ONLY)')
	$(BIN)/mutmut results

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

benchmark: install .venv/fluke
	$(BIN)/python benchmarks/every_row.py

# Hours of work. An interrupted study goes on where it stopped. Precision is fixed, since "auto" depends on the processor.
# `encoders` and `paper` need files that you download first: see docs/results.md.
results: $(STUDIES:%=results-%)

results-paper: DATASETS = --only FashionMNIST --only CIFAR-10 --only RetinaMNIST --only 'Diabetic Retinopathy'

results-%: install
	$(BIN)/fedekd study $* $(DATASETS) --set settings.runtime.precision=float32 $(OPTIONS) --cells results/cells --out results/$*
	cp results/$*/table.md docs/results/$*.md

install: .venv/installed

# The rivals' many dependencies go in an environment of their own, which borrows torch from ours. h5py is for HtFLlib.
.venv/fluke: | install
	$(PYTHON) -m venv $@
	echo $(CURDIR)/.venv/lib/python*/site-packages > $$(echo $@/lib/python*/site-packages)/fedekd.pth
	$@/bin/pip install --quiet fluke-fl==0.8.1 h5py

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --disable-pip-version-check -c constraints.txt -e '.[dev]'
	touch $@

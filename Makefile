PYTHON ?= python3
VENV ?= .venv
BIN := $(abspath $(VENV))/bin
INSTALLER ?= pip install

.PHONY: help demo test quick lint format size docs chaos mutants bench package versions
.DEFAULT_GOAL := help

help: ## List these commands
	@sed -n 's/^\([a-z]*\):.*## \(.*\)/  make \1\t\2/p' Makefile | expand -t 18

demo: $(VENV)/.demo ## Find the galaxies in the Hubble deep field
	mkdir -p build/demo
	cd build/demo && "$(BIN)/python" ../../examples/galaxies.py
	@echo "The picture and the report are in build/demo."

test: $(VENV)/.test ## Run every test; those that need a scheduler skip without it
	"$(BIN)/pytest" -n 3 --dist loadfile --no-loadscope-reorder $(ARGS)

quick: $(VENV)/.test ## Run the quick tests, before each commit
	"$(BIN)/pytest" -n 2 --dist loadfile -m "not slow and not service" $(ARGS)

lint: $(VENV)/.test $(VENV)/.lint ## Run ruff, mypy and import-linter
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"

format: $(VENV)/.lint ## Format the code
	"$(BIN)/ruff" check --fix --quiet .
	"$(BIN)/ruff" format .

size: $(VENV)/.lint ## Count the lines of code, without comments, docstrings and blank lines
	@for part in src/daskrig/[a-z]*/ src/daskrig/_[a-z]*/ 'src/daskrig/*.py' src; do \
	    "$(BIN)/radon" raw --summary $$part | \
	    awk -v part="$$part" '/SLOC/ {total = $$2} END {printf "%6d  %s\n", total, part}'; \
	done

docs: $(VENV)/.docs ## Build the manual into site/
	"$(BIN)/mkdocs" build --strict

chaos: $(VENV)/.test ## Run 100,000 items through kills, freezes and full disks
	"$(BIN)/python" tests/chaos.py

mutants: $(VENV)/.mutants ## Break the deciding code, and count what tests notice; ARGS='*name*' picks
	set -f; "$(BIN)/mutmut" run --max-children 2 $(ARGS)
	@"$(BIN)/mutmut" results --all true | "$(BIN)/python" tests/mutation_score.py

bench: $(VENV)/.bench ## Measure daskrig beside its peers; ARGS picks rows
	"$(BIN)/python" benchmarks/run.py $(ARGS)

package: $(VENV)/.lint ## Run the demo from a wheel and from a git URL, outside the checkout
	PYTHON="$(BIN)/python" tests/packaging.sh

versions: $(VENV)/.lint ## Run the quick tests on the oldest and newest Python and dependencies
	PYTHON="$(BIN)/python" tests/versions.sh $(ARGS)

$(VENV)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "daskrig needs Python 3.11 or later. Try: make PYTHON=python3.12 ...")'
	$(PYTHON) -m venv "$(VENV)"

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(VENV)/pyvenv.cfg
	"$(BIN)/python" -m $(INSTALLER) --quiet --editable '.[$*]'
	@touch "$@"

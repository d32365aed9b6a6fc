PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
export PATH := $(BIN):$(PATH)
# Quarto from the PATH, or else from the environment that `make docs` creates.
WITH_QUARTO := $(if $(shell command -v quarto),,micromamba run -p $(CURDIR)/.quarto-env)

.PHONY: demo test test-all lint export docs bench gpu

demo: .venv/ready  ## make a DINOv2 segmenter faster; or DINOv2 alone, on IMAGES=folder
	"$(BIN)/python" examples/demo.py $${IMAGES:+"$$IMAGES"}

PYTEST := OMP_NUM_THREADS=1 "$(BIN)/pytest" -q -n auto --maxprocesses 8 --dist worksteal

test: .venv/ready  ## run every chapter, and the quick tests
	$(PYTEST) -m "not slow"

test-all: .venv/ready  ## those, and the how-tos, the worked runs at their smallest and the long fits
	$(PYTEST)

lint: .venv/ready
	"$(BIN)/ruff" check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports" --no-cache

export: .venv/ready  ## write the package from the notebooks
	"$(BIN)/nbdev-export"
	@# The export rewrites pyproject.toml as it was, which is no reason to install again.
	@touch .venv/ready

docs: .venv/ready $(if $(WITH_QUARTO),.quarto-env)  ## render the site into _docs, and the README
	$(WITH_QUARTO) nbdev-docs
	$(WITH_QUARTO) nbdev-readme

bench: .venv/ready  ## DATA=folder [SUITES="lesions recall"] [OUT=folder]; run it again to resume
	"$(BIN)/python" -m benchmarks "$${DATA:?give DATA=folder}" $(SUITES) $${OUT:+--out "$$OUT"}

gpu: .venv/ready  ## the CUDA checks and timings, and fidelity on SCANS=folder; on the CPU where there is no GPU
	"$(BIN)/python" -m benchmarks.gpu $${SCANS:+--scans "$$SCANS"}

.venv/ready: requirements-dev.txt settings.ini pyproject.toml
	$(PYTHON) -m venv .venv
	"$(BIN)/pip" install -q --no-compile -r requirements-dev.txt -e ".[all]"
	@# Two reference implementations for the tests, which need none of their many dependencies.
	"$(BIN)/pip" install -q --no-deps reptrix mcr2==1.0.2
	@# The tests run exported files in OpenVINO. Its telemetry is one of its dependencies, and is left out.
	"$(BIN)/pip" install -q --no-compile --no-deps openvino==2026.5.1
	touch $@

.quarto-env:
	@command -v micromamba >/dev/null || { echo "make docs needs Quarto (https://quarto.org), or micromamba to install it"; exit 1; }
	micromamba create -q -y -p $(CURDIR)/$@ -c conda-forge quarto=1.9.38

PYTHON ?= python3
VENV ?= .venv
MARKS ?= not long
BIN := $(VENV)/bin
INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
PROJECTS := pyproject.toml $(wildcard plugins/*/pyproject.toml)
SOURCES := hal_core $(patsubst %/plugin.py,%,$(wildcard plugins/*/hal_*/plugin.py))

# CUDA's libraries are gigabytes, and the wrong ones replace PyTorch's. So the plugin is installed
# bare, and then asked for its extra, which is none without an NVIDIA driver.
ASK_CUDA := cuda=$$($(BIN)/python -m hal_cuda.packages)
INSTALL_CUDA := $(ASK_CUDA) && { [ -z "$$cuda" ] || $(INSTALL) $$cuda; }

# The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint mlu-standin venv

demo: $(VENV)/.demo
	$(BIN)/hal devices
	$(BIN)/hal bench resnet50

test: $(VENV)/.test
	$(BIN)/python -m pytest -n auto --maxprocesses 8 --dist worksteal -m '$(MARKS)' $(PYTEST_ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict $(SOURCES)
	$(BIN)/lint-imports

mlu-standin:
	$(MAKE) -C plugins/hal_mlu/tests/standin PREFIX=$(CURDIR)/build/neuware

venv: $(BIN)/python

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.demo: $(PROJECTS) | venv
	$(INSTALL) -e . -e ./plugins/hal_cpu -e ./plugins/hal_cuda
	$(INSTALL_CUDA)
	@touch $@

$(VENV)/.test: $(PROJECTS) | venv
	$(INSTALL) -e '.[examples,test]' -e ./plugins/hal_cpu -e ./plugins/hal_cuda \
		-e ./plugins/hal_mlu -e ./plugins/hal_opencl
	$(INSTALL_CUDA)
	@touch $@

# mypy reads the frameworks' own types, so it needs them installed. CUDA's extra is named again,
# so that pip picks a PyTorch that goes with it.
$(VENV)/.lint: $(VENV)/.test
	$(ASK_CUDA) && $(INSTALL) -e '.[lint,onnx,ray,torch]' $$cuda
	@touch $@

PYTHON_VERSION := $(shell cat .python-version)
PYTHON ?= python$(PYTHON_VERSION)
BIN := .venv/bin
TORCH := $(shell grep '^torch==' requirements.lock)

TAG ?= $(shell sed -n 's/^version = "\(.*\)"/\1/p' pyproject.toml)
BUILDER ?= docker
ENGINES ?= vllm sglang trtllm
PYTHON_BASE ?= docker.io/library/python:$(PYTHON_VERSION)-slim
vllm_BASE ?= docker.io/vllm/vllm-openai:v0.36.0
sglang_BASE ?= docker.io/lmsysorg/sglang:v1.0.1
trtllm_BASE ?= nvcr.io/nvidia/tensorrt-llm/release:1.3.0rc29

# uv compiles nothing, and without byte code each of the tests' many processes takes seconds longer to start.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-vllm test-sglang test-cluster test-others test-slow simulate bench lint generate lock images

## Serve a model from two real engines and train it live. ENGINE=sglang picks the other; KEEP=1 leaves it running.
demo: .venv/.complete
	@$(BIN)/python examples/demo.py $(if $(ENGINE),--engine $(ENGINE)) $(if $(KEEP),--keep)

## Everything that CI runs, two parts at a time, since each spends much of its time waiting. ARGS picks some tests.
test: .venv/.complete
ifdef ARGS
	$(BIN)/pytest $(ARGS)
else
	@$(MAKE) --no-print-directory --jobs 2 --keep-going --output-sync test-vllm test-cluster test-sglang test-others
endif

test-vllm: .venv/.complete
	$(BIN)/pytest tests/engines -k 'not [sglang'

test-sglang: .venv/.complete
	$(BIN)/pytest tests/engines -k '[sglang'

test-cluster: .venv/.complete
	$(BIN)/pytest tests/cluster

test-others: lint
	$(BIN)/pytest --ignore tests/engines --ignore tests/cluster

## The long cases on real engines.
test-slow: .venv/.complete
	$(BIN)/pytest -m slow $(ARGS)

## 10,000 seeds of the simulation. ARGS='--seed 7' prints the end of one's trace.
simulate: .venv/.complete
	@$(BIN)/python -m tests.simulation $(ARGS)

## One benchmark: NAME is one of those in docs/performance.md. Its last line is JSON.
bench: .venv/.complete
	@test -n "$(NAME)" || { echo "Say which: make bench NAME=stall (or patch, publish, fanout, group, rollout, gateway, client, scale, grpo, chaos, gpu-swap)"; exit 2; }
	@HF_HUB_DISABLE_PROGRESS_BARS=1 $(BIN)/python -m benchmarks.$(subst -,_,$(NAME)) $(ARGS)

lint: .venv/.complete
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports

## Build and push PREFIX/operator:TAG and one image for each of ENGINES. BUILDER is docker, podman or buildah.
images: image-operator $(ENGINES:%=image-%)

image-%:
	@test -n "$(PREFIX)" || { echo "Say where to push: make images PREFIX=registry.example.com/team"; exit 2; }
	@test $* = operator -o -n "$($*_BASE)" || { echo "ENGINES takes vllm, sglang and trtllm, not $*"; exit 2; }
	$(BUILDER) build $(BUILD_ARGS) --build-arg PYTHON_BASE=$(PYTHON_BASE) --tag $(PREFIX)/$*:$(TAG) \
		$(if $($*_BASE),--build-arg BASE=$($*_BASE) --file engine_image/Dockerfile,--file operator/Dockerfile) .
	$(BUILDER) push $(PUSH_ARGS) $(PREFIX)/$*:$(TAG)

## Write crds/, the tables in docs/, and what the chart and deploy/ take from the code.
generate: .venv/.complete
	$(BIN)/python -m tools.generate

lock: .venv/.complete
	$(BIN)/uv pip compile --quiet --upgrade --extra dev --no-header --no-annotate \
		--output-file requirements.lock pyproject.toml

# pip picks torch, because pip's settings are where people name an index with its small CPU build.
.venv/.complete: .python-version pyproject.toml requirements.lock
	@echo "Installing into .venv"
	@$(PYTHON) --version | grep -qF 'Python $(PYTHON_VERSION).' || { echo "Python $(PYTHON_VERSION) is needed: set PYTHON"; exit 2; }
	@$(PYTHON) -m venv --clear .venv
	@$(BIN)/python -m pip install --quiet --constraint requirements.lock uv
	@$(BIN)/python -m pip download --quiet --no-deps --dest .venv/wheels '$(TORCH)'
	@$(BIN)/uv pip install --quiet --python .venv --find-links .venv/wheels --constraint requirements.lock --editable '.[dev]'
	@rm -r .venv/wheels
	@touch $@

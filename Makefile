# scripts/get-python.sh finds or installs the Python of .python-version, unless PYTHON names an interpreter.
# That version stays behind the newest until onnxruntime and h5py have builds for it.
JOB ?= jobs/demo.toml
IMAGE ?= blocknas.sif
CUDA ?= cu132
APPTAINER ?= $(shell command -v apptainer || command -v singularity || echo apptainer)

BIN := .venv/bin
LOGIN := .venv-login/bin
PINS := pyproject.toml constraints.txt
# These stamp files mark a complete installation. A `blocknas` script does not: `pip install .` also writes one.
INSTALLED := $(BIN)/.installed
# With an image, the login node only talks to Slurm. Without one, the jobs run in the full environment.
SUBMITTER = $(if $(shell grep -sE '^\s*(cluster\.)?image\s*=' "$(JOB)")$(findstring cluster.image,$(ARGS)),$(LOGIN),$(BIN))

.PHONY: help python demo run test test-slow test-all test-hosts test-gpu test-peers test-lowest docs lock lint bench bench-gpu image submit status cancel doctor cli

help:
	@echo 'make demo | run JOB=… | test | lint | docs | bench | test-gpu | bench-gpu'
	@echo 'make python | image | doctor JOB=… | submit JOB=… | status JOB=… | cancel JOB=… | cli ARGS=…'

python:
	@scripts/get-python.sh --install

$(INSTALLED): $(PINS)
	scripts/create-venv.sh .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@

$(LOGIN)/.installed: $(PINS)
	scripts/create-venv.sh .venv-login
	$(LOGIN)/pip install --quiet --constraint constraints.txt pydantic rich submitit typer
	$(LOGIN)/pip install --quiet --no-deps --editable .
	touch $@

runs/demo.zarr: | $(INSTALLED)
	$(BIN)/blocknas simulate $@ --subjects 20

demo: $(INSTALLED) runs/demo.zarr
	$(BIN)/blocknas run jobs/demo.toml $(ARGS)

run: $(INSTALLED)
	$(BIN)/blocknas run "$(JOB)" $(ARGS)

test: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m 'not slow' $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m slow $(ARGS)

# One session, so that the quick tests run while the cluster tests wait for Slurm.
test-all: $(INSTALLED)
	$(BIN)/pytest --numprocesses 2 --dist loadgroup $(ARGS)

test-hosts: $(INSTALLED)
	BLOCKNAS_TEST_HOSTS=1 $(BIN)/pytest tests/cluster/test_hosts.py $(ARGS)

# The first line fails where there is no usable GPU, since the tests would only skip.
test-gpu: $(INSTALLED)
	$(BIN)/python -c 'from blocknas.launch.gpus import get_gpu_count; get_gpu_count("cuda")'
	$(BIN)/pytest -m gpu $(ARGS)

$(BIN)/uv: | $(INSTALLED)
	$(BIN)/pip install --quiet uv

# Apart from .venv, so that they change none of its versions. torchaudio's compiled part needs CUDA, and is not used.
build/peers: tests/api/peers.txt | $(BIN)/uv
	rm -rf $@
	$(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target $@ --requirement $<
	rm $@/torchaudio/lib/*.so

test-peers: $(INSTALLED) build/peers
	PYTHONPATH="$(CURDIR)/build/peers" $(BIN)/pytest --numprocesses 2 --dist loadgroup tests/api/test_peers.py $(ARGS)

test-lowest: | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python .venv-lowest
	$(BIN)/uv pip install --quiet --python .venv-lowest --resolution lowest-direct --editable '.[all]'
	$(BIN)/uv pip install --quiet --python .venv-lowest edfio eeglabio hypothesis ipykernel pybv pytest pytest-xdist
	.venv-lowest/bin/pytest --numprocesses 2 --dist loadgroup -m 'not slow' --ignore tests/test_packaging.py $(ARGS)

# torch is left out, since the image chooses its own build of it.
lock: | $(BIN)/uv
	echo torch | $(BIN)/uv pip compile --quiet --extra all --constraint constraints.txt --excludes /dev/stdin \
		--python $(BIN)/python --no-annotate --custom-compile-command 'make lock' pyproject.toml -o container/requirements.lock

docs: $(INSTALLED)
	$(BIN)/mkdocs build --strict

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: $(INSTALLED)
	$(BIN)/python benchmarks/epoch.py
	$(BIN)/python benchmarks/whole_run.py $(ARGS)

bench-gpu: $(INSTALLED)
	$(BIN)/python benchmarks/gpu.py $(ARGS)

image:
	python=$$(scripts/get-python.sh) && "$$python" -m blocknas.launch.slurm.runtime "$(APPTAINER)" \
		--force --build-arg CUDA=$(CUDA) $(BUILD_ARGS) "$(IMAGE)" apptainer.def

submit doctor status cancel: $(SUBMITTER)/.installed
	$(SUBMITTER)/blocknas $@ "$(JOB)" $(ARGS)

cli:
	"$(APPTAINER)" exec --cleanenv --bind "$(CURDIR)" --pwd "$(CURDIR)" $${TMPDIR:+--bind "$$TMPDIR"} $(APPTAINER_ARGS) \
		"$(IMAGE)" env $${TMPDIR:+"TMPDIR=$$TMPDIR"} $${SLURM_JOB_ID:+"SLURM_JOB_ID=$$SLURM_JOB_ID"} \
		$${CUDA_VISIBLE_DEVICES+"CUDA_VISIBLE_DEVICES=$$CUDA_VISIBLE_DEVICES"} blocknas $(ARGS)

"""A run with a custom search space in a real Jupyter kernel."""

import os
import signal
import sys

import psutil
import pytest
from helpers import PROJECT_ROOT, read_fit_log, wait_until
from jupyter_client.manager import start_new_kernel

SPACE_CELL = """
%env UNUSED=1
import blocknas
from helpers import make_dataset
from torch import nn

class StdLayer(nn.Module):
    def forward(self, x):
        return x.std(2)

class Head(nn.Linear):
    pass

def build_network(trial, shape):
    return nn.Sequential(StdLayer(), Head(shape.channels, trial.suggest_int("size", 2, 8)), nn.LazyLinear(CLASSES))

CLASSES = 2
"""
RUN_CELL = """blocknas.run(
    *make_dataset().values(), out="run", workers=1, protocol={"blocks": 2, "inner_folds": 2},
    search={"space": build_network, "families": "spectrum", "trials": 4, "epochs": 5}, %s
)"""


@pytest.fixture
def kernel(tmp_path):
    paths = os.pathsep.join([str(PROJECT_ROOT), str(PROJECT_ROOT / "tests")])
    environment = os.environ | {"PYTHONPATH": paths, "PATH": f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"}
    manager, client = start_new_kernel(startup_timeout=300, cwd=tmp_path, env=environment)
    yield manager, client
    client.stop_channels()
    manager.shutdown_kernel(now=True)


def collect_outputs(client, message_id):
    """Wait until the cell that `message_id` submitted has finished, and return its messages by type."""
    outputs = {}
    while True:
        message = client.get_iopub_msg(timeout=600)
        is_idle = message["content"].get("execution_state") == "idle"
        if is_idle and message["parent_header"].get("msg_id") == message_id:
            return outputs
        outputs.setdefault(message["msg_type"], []).append(message["content"])


def run_cell(client, source):
    return collect_outputs(client, client.execute(source))


@pytest.mark.slow
def test_notebook_run_is_interrupted_resumed_and_restarted_after_edit(kernel, tmp_path):
    manager, client = kernel
    process = psutil.Process(manager.provisioner.pid)
    run_directory = tmp_path / "run"
    assert "error" not in run_cell(client, SPACE_CELL)

    message_id = client.execute(RUN_CELL % "")
    wait_until(lambda: read_fit_log(run_directory))
    workers = process.children(recursive=True)
    process.send_signal(signal.SIGINT)  # only the kernel receives it, and must terminate its workers
    assert collect_outputs(client, message_id)["error"][0]["ename"] == "KeyboardInterrupt"
    assert workers
    assert not any(worker.is_running() for worker in workers)
    finished_fits = read_fit_log(run_directory)

    outputs = run_cell(client, RUN_CELL % "")
    assert "Resuming" in outputs["stream"][0]["text"]
    assert any("<progress" in update["data"].get("text/html", "") for update in outputs["update_display_data"])
    assert "data:image/png" in outputs["execute_result"][0]["data"]["text/html"]
    assert read_fit_log(run_directory)[: len(finished_fits)] == finished_fits
    assert {fit["family"] for fit in read_fit_log(run_directory)} == {"own", "spectrum"}

    run_cell(client, "class StdLayer(nn.Module):\n    def forward(self, x):\n        return x.var(2)")
    assert "fresh=True" in run_cell(client, RUN_CELL % "")["error"][0]["evalue"]
    assert "x.std(2)" in (run_directory / "notebook_space.py").read_text()
    assert "execute_result" in run_cell(client, RUN_CELL % "fresh=True")
    assert "x.var(2)" in (run_directory / "notebook_space.py").read_text()
    assert "execute_result" in run_cell(client, "blocknas.run(out='run.old-1')")  # uses its stored space

"""Running the manual's commands and the examples verbatim, with smaller recipes and without ONNX."""

import itertools
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
from helpers import PROJECT_ROOT

# Python imports this file at every start, so the workers get it too.
_SMALL_RECIPE = """
import sys
from dataclasses import replace
from blocknas.config.recipes import RECIPES
from blocknas.config import host_resources

host_resources.get_cpu_count = lambda: 1
sys.modules["onnxscript"] = None  # the export has tests of its own, and is slow
RECIPES["default"] = replace(RECIPES["default"], families=("spectrum",), trials=1, search_epochs=1, refit_epochs=1)
RECIPES["nas"] = replace(
    RECIPES["nas"], teacher_families=("spectrum",), trials=1, search_epochs=1, pretraining_factor=1, batch_size=4
)
small_network = {"paper": {"width": 0.5, "head": "average", "dense_layers": 1, "dense0": 128}}
RECIPES["paper"] = replace(RECIPES["paper"], trials=1, search_epochs=1, references=small_network)
"""


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def write_eegmat_dataset(directory):
    """Five subjects, with the file names, the rate and the kinds of channels of PhysioNet's eegmat."""
    import mne

    directory.mkdir()
    rng = np.random.default_rng(0)
    info = mne.create_info(["EEG Fp1", "EEG Pz", "EEG A2-A1", "ECG ECG"], 500, "eeg")
    for subject, (label, seconds) in itertools.product(range(5), [(1, 18), (2, 6)]):
        raw = mne.io.RawArray(1e-5 * label * rng.standard_normal((4, 500 * seconds)), info, verbose="error")
        raw.export(directory / f"Subject{subject:02}_{label}.edf", verbose="error")


def run_doc_command(directory, *command):
    """Return the command's standard output."""
    site_directory = directory / "site"
    site_directory.mkdir(exist_ok=True)
    (site_directory / "sitecustomize.py").write_text(_SMALL_RECIPE)
    environment = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "PYTHONPATH": os.pathsep.join(
            map(str, [site_directory, PROJECT_ROOT, *filter(None, [os.environ.get("PYTHONPATH")])])
        ),
        "MNE_DATA": str(directory),
        "_MNE_FAKE_HOME_DIR": str(directory),
    }
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stdout + process.stderr
    return process.stdout


def run_example(directory, name):
    return run_doc_command(directory, "python", PROJECT_ROOT / "examples" / name)

"""Each recipe's result on a small simulated data set, so that no change alters results unnoticed.

After an intended change, run `python tests/test_pinned_results.py [RECIPE...]`, and say in the changelog that results
change.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from helpers import make_dataset, prepare_run, run_worker

from blocknas.config.recipes import RECIPES

PINNED_RESULTS_FILE = Path(__file__).parent / "fixtures/pinned-results.json"
TOLERANCE = 5e-3  # CPUs with other vector instructions round differently


def compute_result(recipe_name, run_directory):
    """Run the recipe's search for one block, and one refit."""
    arrays = make_dataset(windows_per_subject=16, channel_count=3, window_length=64, effect_size=0.15)
    recipe = RECIPES[recipe_name]
    settings = {"recipe": recipe_name, "search.trials": recipe.trials, "search.epochs": 2}
    if recipe_name == "default":  # other epochs would add its optional, gradient-trained family
        settings["search.epochs"] = recipe.search_epochs
    if recipe_name == "nas":
        settings["search.trials"] = 3
    run = prepare_run(run_directory, arrays, **settings)
    results = run_worker(run, ["s0"])
    (subject_result,) = results.subject_results
    return {
        "members": [[fit.trial, fit.family, fit.parameters] for fit in subject_result.fits],
        "probabilities": subject_result.probabilities[:, 1].round(6).tolist(),
    }


@pytest.mark.parametrize("recipe_name", RECIPES)
def test_recipe_gives_its_pinned_result(tmp_path, recipe_name):
    expected = json.loads(PINNED_RESULTS_FILE.read_text())[recipe_name]
    actual = compute_result(recipe_name, tmp_path / "run")
    assert actual["members"] == expected["members"]
    np.testing.assert_allclose(actual["probabilities"], expected["probabilities"], atol=TOLERANCE)


if __name__ == "__main__":
    for name in sys.argv[1:] or RECIPES:
        with tempfile.TemporaryDirectory() as directory:
            result = compute_result(name, Path(directory, name))
        pinned_results = json.loads(PINNED_RESULTS_FILE.read_text()) | {name: result}
        PINNED_RESULTS_FILE.write_text(json.dumps(pinned_results, indent=1) + "\n")

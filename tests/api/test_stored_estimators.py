"""Estimators that a released version pickled must still load. The fixtures hold simulated data."""

import json
import subprocess
import sys

import numpy as np
import pytest
from helpers import PROJECT_ROOT

# A new process, because the pickle must load before the program has imported anything from blocknas.
LOAD_AND_PREDICT = """
import json, pickle, sys
with open(sys.argv[1], "rb") as file:
    stored = pickle.load(file)
import blocknas
assert callable(blocknas.run) and callable(blocknas.deploy)
estimator = pickle.loads(pickle.dumps(stored["estimator"]))
print(json.dumps([estimator.predict_proba(stored["windows"]).tolist(), stored["probabilities"]]))
"""


@pytest.mark.parametrize(
    "path", sorted(PROJECT_ROOT.glob("tests/fixtures/estimators/*.pickle")), ids=lambda path: path.stem
)
def test_stored_pickle_predicts_stored_probabilities(path):
    actual, expected = json.loads(subprocess.check_output([sys.executable, "-c", LOAD_AND_PREDICT, path]))
    np.testing.assert_allclose(actual, expected, atol=1e-6)

"""Times the first result of a new Python process on a small array: 8 subjects with 20 windows of 2 × 64 each."""

import os
import subprocess
import sys
import tempfile
import time

DATA = """
import numpy as np, blocknas
y, subject = np.arange(160) % 2, np.arange(160) // 20
X = np.random.default_rng(0).standard_normal((160, 2, 64)) * (1 + y)[:, None, None]
"""
CALLS = {
    "BlockNASClassifier().fit(…).predict(X)": "blocknas.BlockNASClassifier().fit(X, y, groups=subject).predict(X)",
    "blocknas.run(…, workers=1)": "blocknas.run(X, y, subject, out='run', workers=1, progress=False)",
    "then result.predict(X), which deploys": "blocknas.report('run').predict(X, progress=False)",
}

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        for name, call in CALLS.items():
            start_cpu_time = sum(os.times()[2:4])
            start_time = time.perf_counter()
            subprocess.run([sys.executable, "-c", DATA + call], cwd=directory, check=True)
            cpu_seconds = sum(os.times()[2:4]) - start_cpu_time
            print(f"{name:42}{cpu_seconds:6.1f} s CPU {time.perf_counter() - start_time:6.1f} s", flush=True)

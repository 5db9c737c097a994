"""Compute a held-out score and predictions from arrays. The subjects are simulated: substitute your own arrays."""

import numpy as np

import blocknas

rng = np.random.default_rng(0)
subject = np.repeat(np.arange(8), 30)
y = rng.choice(["rest", "task"], len(subject))
X = rng.standard_normal((len(subject), 2, 64)) * rng.lognormal(0, 0.2, 8)[subject, None, None]
X[y == "task", 0] += 0.6 * np.sin(np.arange(64))  # the task adds an oscillation to the first channel
is_new = subject == 7

result = blocknas.run(X[~is_new], y[~is_new], subject[~is_new], out="runs/example-arrays")
print(result.scores.round(3))
print(result.predict(X[is_new]).head())
print(f"The report is {result.path / 'report.html'}")

"""Cross-validate the search and a simple baseline with scikit-learn, on simulated subjects."""

import numpy as np
import sklearn
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer

from blocknas import BlockNASClassifier

rng = np.random.default_rng(0)
subject = np.repeat(np.arange(9), 30)
y = rng.integers(2, size=270)
X = rng.standard_normal((270, 2, 64)) + 0.5 * y[:, None, None] * np.sin(np.arange(64))

sklearn.set_config(enable_metadata_routing=True)  # so that `groups` reaches both the splitter and the search
models = {
    "log variance": make_pipeline(FunctionTransformer(lambda X: np.log(X.var(axis=2))), LogisticRegression()),
    "blocknas": BlockNASClassifier(),
}
for name, model in models.items():
    scores = cross_val_score(model, X, y, params={"groups": subject}, cv=GroupKFold(3))
    print(f"{name}: {scores.mean():.1%} on simulated subjects")

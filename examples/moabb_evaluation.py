"""Run MOABB's cross-subject evaluation. `FakeDataset` is noise, so expect chance level. Requires moabb."""

from moabb.datasets.fake import FakeDataset
from moabb.evaluations import CrossSubjectEvaluation
from moabb.paradigms import LeftRightImagery
from sklearn.pipeline import make_pipeline

from blocknas import BlockNASClassifier

# A real dataset, such as moabb.datasets.BNCI2014_001(), is downloaded on first use.
dataset = FakeDataset(["left_hand", "right_hand"], n_subjects=4, n_sessions=1, n_runs=1, n_events=20, seed=0)
evaluation = CrossSubjectEvaluation(paradigm=LeftRightImagery(), datasets=[dataset], hdf5_path="runs/example-moabb")
table = evaluation.process({"blocknas": make_pipeline(BlockNASClassifier())})
print(table[["subject", "score", "time"]])

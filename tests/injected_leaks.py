"""Leaks of a test subject that a faulty change could introduce. Each injector takes a function like `setattr`."""

from blocknas.models.network import Network
from blocknas.protocol import BlockSplit
from blocknas.search import closed_form
from blocknas.search.refit import EnsembleRefitter
from blocknas.training.window_dataset import AccessTracker, WindowDataset


def inject_preprocessing_leak(patch):
    create_subset = AccessTracker.create_subset
    fit_preprocessing = Network.fit_preprocessing
    trackers = []

    def record_tracker(self, *args):
        trackers.append(self)
        return create_subset(self, *args)

    def fit_on_all_subjects(self, subset, from_checkpoint):
        all_subjects = list(trackers[-1]._dataset.subject_rows)
        fit_preprocessing(self, create_subset(trackers[-1], all_subjects, "fit"), from_checkpoint)

    patch(AccessTracker, "create_subset", record_tracker)
    patch(Network, "fit_preprocessing", fit_on_all_subjects)


def inject_search_leak(patch):
    get_training_subjects = BlockSplit.get_training_subjects

    def include_test_subjects(self, fold):
        return [*get_training_subjects(self, fold), *self.test_subjects]

    patch(BlockSplit, "get_training_subjects", include_test_subjects)


def inject_refit_leak(patch):
    fit_members = EnsembleRefitter.fit_members

    def fit_on_all_subjects(self, slot, block, selection, test_subject):
        return fit_members(self, slot, block, selection, None)

    patch(EnsembleRefitter, "fit_members", fit_on_all_subjects)


def inject_normal_equations_leak(patch):
    patch(closed_form, "iter_complement_groups", lambda test_subjects, excluded_subject: [test_subjects])


def inject_untracked_leak(patch):
    """This leak bypasses the access tracker, so only the canary detects it."""
    get_features = WindowDataset.get_features

    def scale_over_all_subjects(self, *args):
        features = get_features(self, *args)
        return features / (features.abs().mean(0) + 1)

    patch(WindowDataset, "get_features", scale_over_all_subjects)


LEAK_INJECTORS = {
    "preprocessing": inject_preprocessing_leak,
    "search": inject_search_leak,
    "refit": inject_refit_leak,
    "normal-equations": inject_normal_equations_leak,
    "untracked": inject_untracked_leak,
}

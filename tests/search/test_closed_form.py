"""The work that the closed-form refits of a block share."""

import numpy as np
import pytest
import torch
from helpers import make_dataset, prepare_run
from hypothesis import given, settings
from hypothesis import strategies as st

from blocknas.search import closed_form
from blocknas.search.fitter import FitKey, ModelFitter, serialize_weights
from blocknas.search.selection import select_fixed_model
from blocknas.storage.atomic_files import compute_sha256
from blocknas.training.scheduler import StreamSlot, run_to_completion


@settings(derandomize=True, deadline=None, database=None)
@given(st.integers(1, 70), st.data())
def test_complement_groups_partition_other_subjects(subject_count, data):
    subjects = [str(number) for number in range(subject_count)]
    excluded_subject = data.draw(st.sampled_from(subjects))
    groups = list(closed_form.iter_complement_groups(subjects, excluded_subject))
    grouped_subjects = [subject for group in groups for subject in group]
    assert sorted([excluded_subject, *grouped_subjects]) == sorted(subjects)
    assert len(groups) <= np.ceil(np.log2(subject_count))


@pytest.mark.parametrize(
    "job_settings",
    [
        {"search.families": "spectrum"},
        {"search.families": "bands"},
        {"search.families": "spectrum", "task": "regression"},
    ],
    ids=["kernel", "linear", "regression"],
)
def test_refit_digest_matches_weights_with_one_serialization_per_block(tmp_path, monkeypatch, job_settings):
    serialized_networks = []

    def record_serialization(network):
        serialized_networks.append(network)
        return serialize_weights(network)

    monkeypatch.setattr(closed_form, "serialize_weights", record_serialization)
    run = prepare_run(tmp_path / "run", make_dataset(class_count=3), **job_settings, **{"protocol.kind": "fixed"})
    fitter = ModelFitter(run, torch.device("cpu"))
    refitter = closed_form.RidgeRefitter(fitter)
    slot = StreamSlot(fitter.device, lambda: 0.0, None, set())
    digests = set()
    for block in run.blocks:
        (member,) = select_fixed_model(block, fitter.space).members
        for test_subject in block.test_subjects:
            fit_key = FitKey("refit", block.id, None, test_subject=test_subject)
            result = refitter.refit_member(slot, fit_key, block, member)
            assert result.record.weights == compute_sha256(serialize_weights(result.network))
            digests.add(result.record.weights)
    assert len(serialized_networks) == len(run.blocks) < len(digests) == len(run.subjects)


@pytest.mark.parametrize(("ranges", "expected_count"), [({}, 256), ({"landmarks": [0, 1024]}, 280)], ids=str)
def test_inner_fold_has_a_smaller_head_unless_the_job_compares_sizes(tmp_path, ranges, expected_count):
    arrays = make_dataset(subject_count=5, windows_per_subject=280)
    run = prepare_run(tmp_path / "run", arrays, **{"search.families": "waveform", "search.ranges": ranges})
    fitter = ModelFitter(run, torch.device("cpu"))
    fold = (FitKey("search", 0, 0, 0), fitter.space.initial_trials[0], run.subjects[:4], run.subjects[4:])
    result = run_to_completion(fitter.device, lambda slot: closed_form.fit_ridge_fold(fitter, slot, *fold))
    assert len(result.network.branches[0].landmarks) == expected_count

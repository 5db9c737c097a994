"""A lack of memory or disk space stops a run, and never decides its result."""

import errno
import itertools
import resource
import signal

import pytest
import torch
from helpers import PROJECT_ROOT, assert_same_predictions, make_dataset, prepare_run, run_worker

import blocknas
from blocknas.config.memory_limit import describe_memory_error
from blocknas.search import custom_space
from blocknas.search.fitter import ModelFitter
from blocknas.search.sampler import propose_enqueued_trial, propose_trial
from blocknas.search.worker import MAX_CRASHES

CUSTOM_SPACE = {"search.space": f"{PROJECT_ROOT}/jobs/own_space.py:build"}
ALLOCATION_ERRORS = [MemoryError(), torch.OutOfMemoryError("CUDA out of memory"), RuntimeError("std::bad_alloc")]


def make_wrapped_memory_error():
    error = ValueError("The layer cannot be built.")
    error.__cause__ = MemoryError()
    return error


def fail_custom_build(monkeypatch, error, call_index=0):
    """Raise `error` while a custom network is built for the `call_index`-th time, counted from 0."""
    check_module = custom_space._check_module
    calls = itertools.count()

    def check_or_raise(*args):
        if next(calls) == call_index:
            raise error
        check_module(*args)

    monkeypatch.setattr(custom_space, "_check_module", check_or_raise)


@pytest.mark.parametrize("error", ALLOCATION_ERRORS, ids=repr)
def test_out_of_memory_in_fit_stops_run(tmp_path, monkeypatch, error):
    def raise_error(*args, **kwargs):
        raise error

    run = prepare_run(tmp_path / "run", make_dataset())
    monkeypatch.setattr(ModelFitter, "fit", raise_error)
    with pytest.raises(blocknas.BlocknasError, match=r"Trial 0 of block 0 \(statistics\).*out of memory.*Resume"):
        run_worker(run)
    assert not run.blocks[0].read_trials()


@pytest.fixture(scope="module")
def custom_run(tmp_path_factory):
    settings = {**CUSTOM_SPACE, "search.max_parameters": 10**6}
    return prepare_run(tmp_path_factory.mktemp("custom") / "run", make_dataset(), **settings)


@pytest.mark.parametrize(
    "error",
    [*ALLOCATION_ERRORS, OSError(errno.ENOMEM, "Cannot allocate memory"), make_wrapped_memory_error()],
    ids=repr,
)
@pytest.mark.parametrize("call_index", [0, 1], ids=["sampling", "counting-parameters"])
@pytest.mark.parametrize("is_enqueued", [False, True], ids=["sampled", "enqueued"])
def test_out_of_memory_in_proposal_is_raised(custom_run, monkeypatch, error, call_index, is_enqueued):
    space = custom_space.create_search_space(custom_run.config, custom_run.data_info)
    trial_number = len(space.initial_trials)
    fail_custom_build(monkeypatch, error, call_index)
    with pytest.raises(type(error)) as raised:
        if is_enqueued:
            propose_enqueued_trial(space, 0, trial_number, [], {"filters": 16})
        else:
            propose_trial(space, 0, trial_number, [], [])
    assert raised.value is error


@pytest.mark.parametrize("error", [MemoryError(), make_wrapped_memory_error()], ids=repr)
def test_out_of_memory_in_any_custom_build_leaves_trials_intact(tmp_path, error):
    """The run is resumed until its search ends, and each attempt fails one build later than the previous one."""
    settings = {**CUSTOM_SPACE, "search.trials": 2, "search.parallel": 1, "search.epochs": 1}
    reference = prepare_run(tmp_path / "reference", make_dataset(), **settings)
    run_worker(reference, ["s0"])
    run = prepare_run(tmp_path / "run", make_dataset(), **settings)
    block = run.get_subject_block("s0")
    stop_count = 0
    for call_index in itertools.count():
        with pytest.MonkeyPatch.context() as patch:
            fail_custom_build(patch, error, call_index)
            try:
                run_worker(run, ["s0"])
            except (type(error), blocknas.BlocknasError) as raised:
                assert describe_memory_error(raised)
                stop_count += 1
        if block.read_selection():
            break
        assert stop_count == call_index + 1
    assert stop_count > 3
    assert block.read_trials() == reference.get_subject_block("s0").read_trials()


def test_trial_that_kills_its_worker_is_fitted_on_resume(tmp_path, finished_run):
    run = prepare_run(tmp_path / "run", make_dataset())
    run.failure_directory.mkdir()
    run.get_crash_file("trial-0-1-0").write_text("worker-0 exited with -9\n" * MAX_CRASHES)
    with pytest.raises(blocknas.BlocknasError, match=r"Trial 1 of block 0.*killed its worker"):
        run_worker(run)
    assert all(trial.state != "failed" for block in run.blocks for trial in block.read_trials())
    run.clear_failures()
    run_worker(run)
    assert_same_predictions(blocknas.report(run.path), finished_run)


def test_full_cache_directory_is_named(tmp_path):
    dataset = ModelFitter(prepare_run(tmp_path / "run", make_dataset()), torch.device("cpu")).dataset
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_FSIZE)
    previous_handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, hard_limit))
    try:
        with pytest.raises(OSError, match=r"cannot be cached in .*feature-cache: .*Free some space"):
            dataset.get_features(torch.nn.Flatten())
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, (soft_limit, hard_limit))
        signal.signal(signal.SIGXFSZ, previous_handler)

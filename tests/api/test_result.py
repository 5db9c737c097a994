import pytest

import blocknas
from blocknas import BlocknasError


def test_result_tables_are_consistent(finished_run):
    assert finished_run.scores.loc["accuracy", "mean"] == pytest.approx(finished_run.subjects.accuracy.mean())
    assert finished_run.scores.loc[finished_run.summary["metric"], "mean"] == finished_run.mean_score
    selected_trials = finished_run.members.merge(finished_run.trials, on=["block", "trial", "family"])
    assert len(selected_trials) == len(finished_run.members)
    assert set(selected_trials.state) == {"complete"}


def test_notebook_display_has_score_and_figures(finished_run):
    html = finished_run._repr_html_()
    assert f"{finished_run.mean_score:.1%}" in html
    assert html.count("data:image/png") == 2
    assert finished_run.figures["subjects"]._repr_png_().startswith(b"\x89PNG")
    assert f"{finished_run.mean_score:.4g}" in repr(finished_run)


def test_failed_audit_hides_scores(finished_run):
    summary = finished_run.summary | {"audit": {"passed": False, "breaches": ["a leak"]}}
    result = blocknas.Result(finished_run.path, summary)
    assert result._repr_html_() is None
    assert "fails its audit" in repr(result)
    for name in ("scores", "figures", "mean_score", "methods"):
        with pytest.raises(BlocknasError, match="a leak"):
            getattr(result, name)

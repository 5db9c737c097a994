import numpy as np
import pandas as pd
import pytest
from helpers import make_dataset, prepare_run, run_cli_checked, run_worker
from scipy import stats

import blocknas
from blocknas import BlocknasError
from blocknas.results.score_tables import ScoreTable


def test_compare_pairs_runs_and_tables_by_subject(finished_run, tmp_path):
    fixed_run = prepare_run(tmp_path / "fixed", make_dataset(), **{"protocol.kind": "fixed"})
    run_worker(fixed_run)
    scores = finished_run.subjects.set_index("subject").accuracy
    reference_scores = (scores - [0.1, 0.2, 0, 0.05, 0, 0.3])[::-1]
    rows = "".join(f"{name};{100 * value:.4f} %\r\n".replace(".", ",") for name, value in reference_scores.items())
    table_file = tmp_path / "other.csv"
    table_file.write_text("MiniRocket\r\n\r\nSubject;Accuracy\r\n" + rows)

    with_table, with_run, with_series = blocknas.compare(finished_run, table_file, fixed_run.path, reference_scores)
    assert (with_table.metric, with_table.wins, with_table.ties, with_table.losses) == ("accuracy", 4, 2, 0)
    assert with_series.interval == pytest.approx(with_table.interval, abs=1e-4)
    assert with_table.p_holm > with_table.p > stats.ttest_rel(scores, reference_scores[::-1]).pvalue
    assert with_run.difference == pytest.approx(finished_run.mean_accuracy - with_run.other.mean_score)
    assert "4/2/0" in run_cli_checked("compare", finished_run.path, table_file)


def test_compare_uses_only_common_subjects(finished_run, tmp_path):
    arrays = make_dataset(subject_count=5, class_count=3, window_length=40)
    other_run = prepare_run(tmp_path / "other", arrays, **{"protocol.kind": "fixed"})
    other_scores = run_worker(other_run).scores.get_subject_scores("balanced_accuracy")
    scores = finished_run.subjects.set_index("subject").balanced_accuracy
    frame = pd.DataFrame({"Subject": ["S0", "s1", "s2", "s3", "zz"], "Balanced accuracy": [51, 63, 70, None, 50]})

    with_run, with_frame = blocknas.compare(finished_run, other_run.path, frame)
    assert with_run.metric == "balanced_accuracy"
    assert with_run.difference == pytest.approx(scores[:5].mean() - np.mean(list(other_scores.values())))
    assert "other classes" in with_run.notes[0]
    assert "s5" in with_run.notes[1]
    differences = scores[:3] - [0.51, 0.63, 0.7]
    assert with_frame.difference == pytest.approx(differences.mean())
    assert with_frame.p_wilcoxon == pytest.approx(stats.wilcoxon(differences).pvalue)
    with pytest.raises(BlocknasError, match="share fewer than 2 subjects"):
        blocknas.compare(finished_run, frame[2:])
    with pytest.raises(BlocknasError, match="need the same column"):
        blocknas.compare(finished_run, frame, metric="auroc")


def test_compare_names_families_that_confound_the_fusion(finished_run, tmp_path):
    for fusion in ("early", "late"):
        run_worker(prepare_run(tmp_path / fusion, make_dataset(), **{"protocol.kind": "fixed", "model.fusion": fusion}))
    with_search, with_same_family = blocknas.compare(tmp_path / "late", finished_run, tmp_path / "early")
    assert "differ in their families as well as in model.fusion" in with_search.notes[0]
    assert with_same_family.notes == []


@pytest.mark.parametrize("values", [[-0.25, -0.5], [-25, -50]], ids=["fractions", "percentages"])
def test_score_table_allows_negative_values_only_for_correlation(values):
    subjects = ["a", "b"]
    frame = pd.DataFrame({"subject": subjects, "correlation": values, "accuracy": values})
    table = ScoreTable.from_dataframe(frame, "table")
    assert table.get_subject_scores("correlation", subjects) == {"a": -0.25, "b": -0.5}
    with pytest.raises(BlocknasError, match="outside 0 to 100%"):
        table.get_subject_scores("accuracy", subjects)

"""The report's files agree with each other, and escape users' text."""

import csv
import re

import numpy as np
import pandas as pd
from helpers import make_dataset, prepare_run, run_cli_checked, run_worker

import blocknas


def test_all_outputs_show_same_interval(finished_run):
    low, high = finished_run.interval
    assert [low, high] == finished_run.scores.loc["balanced_accuracy", ["low", "high"]].tolist()
    expected = f"{100 * low:.1f} to {100 * high:.1f}"
    status_output = run_cli_checked("status", finished_run.path)
    page = (finished_run.path / "report.html").read_text()
    for text in (status_output, finished_run.methods, page):
        assert set(re.findall(r"95% interval +(\d[\d.]* to [\d.]*\d)", text)) == {expected}
    assert f"& {low:.3f} to {high:.3f} &" in (finished_run.path / "paper/table.tex").read_text()


def test_architecture_tables_add_up_to_each_blocks_size(finished_run):
    layers = pd.read_csv(finished_run.path / "paper/architectures.csv")
    latex = (finished_run.path / "paper/architectures.tex").read_text()
    page = (finished_run.path / "report.html").read_text()
    for block in finished_run.summary["blocks"]:
        block_layers = layers[layers.block == block["block"]]
        assert block_layers[["parameters", "macs"]].sum().tolist() == [block["parameters"], block["macs"]]
        assert block_layers.trial.unique().tolist() == [member["trial"] for member in block["members"]]
        assert f"Total & & {block['parameters']:,} & {block['macs']:,} " in latex
        assert f"{block['parameters']:,} parameters, {block['macs']:,} MACs" in page


def test_names_are_escaped_in_html_latex_and_csv(tmp_path):
    subjects = ["<script>alert(1)</script>", "=1+1", r"$\bad{$", 'a,"b"\nc', "被験者", "007"]
    class_names = np.array([r"50%_\input{x}", "@<b>"])
    arrays = make_dataset()
    arrays |= {"subject": np.resize(subjects, 144), "y": class_names[arrays["y"]]}
    run = prepare_run(tmp_path / "run", arrays, **{"search.trials": 2})
    run_worker(run)
    result = blocknas.report(run.path)

    page = run.report_file.read_text()
    assert "<script>" not in page
    assert "@<b>" not in page
    assert "http" not in page
    assert page.count("<img") == len(list(run.path.glob("paper/*.pdf"))) >= 9
    assert r"50\%\_\textbackslash{}input\{x\}" in (run.path / "paper/table.tex").read_text()
    with run.predictions_file.open(newline="") as file:
        for row in csv.reader(file):
            assert not any(cell.startswith(("=", "@")) for cell in row)
    assert result.predictions.subject.tolist() == arrays["subject"].tolist()
    assert result.summary["audit"]["passed"]


def test_control_characters_are_escaped_in_text_outputs(tmp_path):
    class_names = np.array(["\x1b[31mrest\x07", "\u202etask\x9b"])
    labels = (np.arange(144) < 6).astype(int)
    arrays = make_dataset(effect_size=0)
    arrays |= {"subject": np.char.add(arrays["subject"], "\x1b\x08x"), "y": class_names[labels]}
    run = prepare_run(tmp_path / "run", arrays, **{"protocol.kind": "fixed", "search.metric": "accuracy"})
    run_worker(run)
    result = blocknas.report(run.path)

    filenames = ("paper/table.tex", "paper/methods.txt", "report.html", "summary.json")
    texts = {name: (run.path / name).read_text() for name in filenames}
    for text in (*texts.values(), repr(result), result._repr_html_()):
        assert not re.search("[\x1b\x07\x08\x9b\u202e]", text)
    assert r"\textbackslash{}x1b[31mrest" in texts["paper/table.tex"]
    assert r"\x1b" not in texts["paper/table.tex"]

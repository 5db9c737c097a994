import copy

import onnx
import torch
from helpers import make_dataset, prepare_run

from blocknas.inference.onnx_export import export_onnx
from blocknas.models.ensemble import Ensemble
from blocknas.search.final_model import fit_final_network


def test_onnx_export_supports_shared_feature_extractor(tmp_path):
    run = prepare_run(tmp_path / "run", make_dataset(), **{"protocol.kind": "fixed", "search.families": "waveform"})
    first_member, windows = fit_final_network(run, torch.device("cpu"))
    second_member = copy.deepcopy(first_member)
    second_member.feature_extractor = first_member.feature_extractor
    assert (
        export_onnx(Ensemble([first_member, second_member], [0.7, 0.3]).eval(), windows, tmp_path / "model.onnx")
        <= 1e-4
    )


class TranslatedOperators(torch.nn.Module):
    """Calls each operator that has a custom translation, in the forms that a custom network may use."""

    def forward(self, x_BCT):
        indices = torch.tensor([2, 0, 0])
        parts = [
            x_BCT.index_select(1, indices),
            x_BCT.index_select(-1, indices),
            x_BCT.pow(2) + x_BCT.abs().pow(1.5) + x_BCT.pow(3),
            x_BCT.double().pow(3).float(),
            torch.arange(6).pow(2.0) * torch.arange(6).pow(3) * x_BCT / 1000,
            *x_BCT.chunk(2, 2)[::-1],
            *x_BCT.split(4, -1)[::-1],
            *x_BCT.split([1, 0, 5], -1)[::-1],
            torch.cat([x_BCT, -x_BCT]).split([x_BCT.shape[0]] * 2)[1],
        ]
        return torch.cat([part.flatten(1) for part in parts], 1)


def test_custom_translations_match_torch(tmp_path):
    windows = torch.randn(5, 3, 6, generator=torch.Generator().manual_seed(0))
    assert export_onnx(TranslatedOperators().eval(), windows, tmp_path / "model.onnx") <= 1e-5
    model = onnx.load(tmp_path / "model.onnx")
    onnx.checker.check_model(model)
    assert [operator_set.domain for operator_set in model.opset_import] == [""]

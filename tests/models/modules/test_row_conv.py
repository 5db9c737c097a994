import pytest
import torch

from blocknas.models.modules.layers import RowConv


@pytest.mark.parametrize("options", [{"stride": 4}, {"padding": 2, "groups": 4}])
def test_row_conv_matches_conv1d_with_the_same_weights(options):
    torch.manual_seed(0)
    reference = torch.nn.Conv1d(4, 8, 5, **options)
    row_conv = RowConv(4, 8, 5, **options)
    row_conv.load_state_dict(reference.state_dict())
    x_BCT = torch.randn(2, 4, 21)
    torch.testing.assert_close(row_conv(x_BCT)[:, :, 0], reference(x_BCT))

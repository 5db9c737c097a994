import pytest

from blocknas import BlocknasError
from blocknas.config.job_file import make_config, parse_overrides, read_config_file


@pytest.mark.parametrize("depth", [30, 400, 5000])
@pytest.mark.parametrize(
    "make_line",
    [
        lambda depth: f"classes = {'[' * depth}{']' * depth}",
        lambda depth: f"classes = {'{a = ' * depth}1{'}' * depth}",
        lambda depth: f"{'a.' * depth}a = 1",
    ],
)
def test_deep_nesting_is_rejected_in_file_and_override(tmp_path, make_line, depth):
    path = tmp_path / "job.toml"
    path.write_text(make_line(depth))
    with pytest.raises(BlocknasError, match=r"job\.toml is nested more than 16 levels"):
        read_config_file(path)
    with pytest.raises(BlocknasError, match="nested more than 16 levels"):
        make_config(parse_overrides([make_line(depth)]))


def test_cyclic_setting_is_rejected():
    search = {}
    search["ranges"] = search
    with pytest.raises(BlocknasError, match="nested more than 16 levels"):
        make_config({"search": search})

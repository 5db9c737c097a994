"""Loading a model directory into torch, without the libraries that only writing one needs."""

from pathlib import Path

import torch

from blocknas.inference.model_card import SPACE_FILENAME, WEIGHTS_FILENAME, ModelCard
from blocknas.search.custom_space import create_search_space
from blocknas.search.final_model import load_final_network


def build_network(model_directory: Path, card: ModelCard) -> torch.nn.Module:
    space = create_search_space(card.job.replace_space_file(model_directory / SPACE_FILENAME), card.data)
    return load_final_network(space, card.members, (model_directory / WEIGHTS_FILENAME).read_bytes())

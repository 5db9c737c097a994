from torch import nn


def build(trial, shape):
    """Map z-scored windows of (batch, shape.channels, shape.samples) to shape.classes logits."""
    trial.suggest_float("lr", 1e-3, 3e-2, log=True)
    filters = trial.suggest_categorical("filters", [16, 32, 64])
    kernel = trial.suggest_categorical("kernel", [3, 7, 15])
    layers, size = [], shape.channels
    for _ in range(trial.suggest_int("layers", 1, 4)):
        layers += [
            nn.Conv1d(size, filters, kernel, stride=2, padding=kernel // 2),
            nn.BatchNorm1d(filters),
            nn.ReLU(),
        ]
        size = filters
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(size, shape.classes))

"""Scores, confidence intervals and significance tests of held-out predictions."""

"""Fixed feature extractors, one per file, each with the family that fits a ridge regression on it."""

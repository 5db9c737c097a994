"""The leakage audit of a run's records, and the run's validity that follows from it."""

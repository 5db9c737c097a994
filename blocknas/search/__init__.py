"""The tasks that train models: the study, trials, the selection, refits and the worker. Each task is idempotent."""

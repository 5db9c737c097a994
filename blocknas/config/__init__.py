"""The job file, the recipes, hyperparameters, and the host's CPU and memory limits."""

"""Preparing a run and starting its workers, as local processes or as Slurm jobs."""

"""Running workers as Slurm jobs, with their container and their database job."""

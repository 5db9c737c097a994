"""`blocknas doctor`: checks that a cluster or a machine can run a job."""

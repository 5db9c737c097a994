"""The command line. It parses arguments, calls the functions of `blocknas.api` and prints their results."""

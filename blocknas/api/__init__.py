"""The functions and classes in `blocknas.__all__`. The command line calls the same functions.

Heavy imports are inside the functions, so that each call loads only the libraries that it needs.
"""

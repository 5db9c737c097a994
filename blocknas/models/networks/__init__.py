"""Networks that are trained by gradient descent, one architecture per file."""

"""The layers and heads that several families share."""

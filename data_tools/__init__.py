"""Tools that prepare a recipe's input or read its output."""

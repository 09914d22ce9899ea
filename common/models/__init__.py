"""A model as the flags name it."""

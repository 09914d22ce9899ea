"""Reading and writing a model's files, a tensor at a time."""

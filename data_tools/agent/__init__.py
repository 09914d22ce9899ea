"""Episodes: a model that calls tools, turn by turn, until it answers."""

"""Judging samples: answer checking, and reward functions, built in or the user's own."""

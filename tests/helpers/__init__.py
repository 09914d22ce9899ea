"""What the tests share. runs.py and ranks.py are the harness."""

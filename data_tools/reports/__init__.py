"""What report.py shows of runs: their metrics, the rows of an update, and samples."""

"""One folder for each published result, with its run.sh. What several of them use lies here."""

"""What several of the commands have in common."""

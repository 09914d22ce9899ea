"""Any torch optimizer: its parameter groups, its state, and whether it can update shards."""

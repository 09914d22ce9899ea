"""Training on any number of ranks: one Engine, over a backend for DDP, FSDP2 or ZeRO."""

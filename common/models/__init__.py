"""Loading a Hugging Face causal LM, and running it on a batch."""

"""Pictures for a vision-language model. A run on text alone loads none of this."""

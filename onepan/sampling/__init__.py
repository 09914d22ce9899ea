"""Drawing completions from a model, the same on any rank and in any batch."""

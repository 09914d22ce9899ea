"""From a row to a chat, and from a chat to token ids and targets."""

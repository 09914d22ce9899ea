"""From files to rows, from rows to chats, pairs, prompts and blocks, and from those to tokens."""

"""From files and folders to rows."""

"""What a config says: resolving it, checking it, its keys' roles, and what it may call."""

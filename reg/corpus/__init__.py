"""Files to conversations to context and reply pairs, in Arrow."""

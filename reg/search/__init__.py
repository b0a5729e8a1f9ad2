"""Replies grounded in search: where it searches, the passages that it finds, and what it learns from."""

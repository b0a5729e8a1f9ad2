"""Measures of replies and of retrieval, their baselines, and the HTML report."""

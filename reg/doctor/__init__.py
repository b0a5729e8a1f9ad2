"""Checks that a machine or a cluster can run REG."""

"""Runs over seeds, sweeps and suites, and their tables."""

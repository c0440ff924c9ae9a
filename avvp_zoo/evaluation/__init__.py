"""Scoring predictions against a dataset, and prediction files. Nothing here imports torch."""

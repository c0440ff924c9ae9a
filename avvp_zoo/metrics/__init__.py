"""Metrics on arrays and events, and each benchmark's scorer. Nothing here imports torch or reads a file."""

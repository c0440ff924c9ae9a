"""Plumbing that knows nothing of AVVP: files, the console, devices and workers."""

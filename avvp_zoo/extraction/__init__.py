"""Turning video files into features."""

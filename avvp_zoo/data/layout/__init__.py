"""Detecting feature files whose names, axis order or hop differ from what the dataset assumes."""

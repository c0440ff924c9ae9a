"""Figures, the error report, and the files that describe a predicted video."""

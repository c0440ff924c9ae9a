"""The checkpoint format, its safe loading, and conversion from the authors' files."""

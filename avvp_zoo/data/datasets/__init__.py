"""The dataset interface, and the built-in datasets."""

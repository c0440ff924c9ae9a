"""The generator of the model zoo. It is not part of the installed package."""

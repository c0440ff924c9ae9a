"""Reading, validating and packing feature files."""

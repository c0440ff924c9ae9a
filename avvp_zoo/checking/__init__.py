"""`check_part`: the tests that every module must pass."""

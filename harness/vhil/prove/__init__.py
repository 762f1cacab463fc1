"""Shows that the suites can fail."""

"""One run of one target: its settings, its opening checks, and the pytest process that does it."""

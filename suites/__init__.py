"""The built-in suites. Each is a folder, and uses only what a user's suite may."""

"""Chooses which tests a job runs: by shard, and by changed paths."""

"""The dummy batches that idle ranks run."""

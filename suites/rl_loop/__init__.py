"""A stock verl training run, end to end."""

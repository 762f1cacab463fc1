"""A hardware-in-the-loop regression harness for vLLM and verl."""

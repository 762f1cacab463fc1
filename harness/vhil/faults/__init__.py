"""What a suite's `faults.py` is made of, and how `vhil prove` loads and injects it."""

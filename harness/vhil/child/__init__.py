"""Code that runs in children and drives the real stack."""

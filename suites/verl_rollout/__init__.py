"""verl's own path, from its trainer to the engine and back."""

"""Tools that say what broke."""

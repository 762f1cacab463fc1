"""Supervised children."""

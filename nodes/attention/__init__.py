"""Decides how each attention call of a patched model runs, and measures it."""

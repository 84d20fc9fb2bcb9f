"""Compares attention settings within a render. docs/compare.md describes it."""

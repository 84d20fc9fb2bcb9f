"""Builds everything that a release publishes."""

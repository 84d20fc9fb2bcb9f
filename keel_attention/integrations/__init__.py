"""Keel behind other libraries' interfaces."""

"""The work behind install.py. It uses only the standard library, since nothing else is there yet."""

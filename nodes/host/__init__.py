"""Follows ComfyUI itself: its prompts, its own sparse attention, and what other plugins do to a model."""

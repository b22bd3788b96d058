"""Profiles as people read them. Nothing here imports torch."""

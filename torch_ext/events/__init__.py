"""The one event table that every source ends in. Nothing here imports torch."""

"""The environment as torch found it. Every ``import torch`` runs this file, so it imports nothing."""

# A Mac reads PYTORCH_ENABLE_MPS_FALLBACK while torch loads, so the emulator must ignore a later change.
fallback: str | None = None

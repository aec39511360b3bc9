"""Activations of Hugging Face causal language models. Only `hooks` imports PyTorch, and it is imported on demand."""

from deltaprop.language.activations import ModelActivations

__all__ = ["ModelActivations"]

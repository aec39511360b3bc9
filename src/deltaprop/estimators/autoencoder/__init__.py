"""Sparse dictionaries: the autoencoder and the transcoder."""

from deltaprop.estimators.autoencoder.dictionary import SparseDictionary
from deltaprop.estimators.autoencoder.model import SparseAutoencoder
from deltaprop.estimators.autoencoder.transcoder import Transcoder

__all__ = ["SparseAutoencoder", "SparseDictionary", "Transcoder"]

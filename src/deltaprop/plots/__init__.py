"""Plots. Each function draws on the matplotlib axes `ax`, or on a new figure if it is `None`, and returns the axes."""

from deltaprop.plots.confusion import confusion_matrix
from deltaprop.plots.curves import learning_curves, learning_speed, training_log
from deltaprop.plots.diagram import network_diagram
from deltaprop.plots.evaluation import calibration, residuals
from deltaprop.plots.explanations import waterfall
from deltaprop.plots.importances import column_importances
from deltaprop.plots.latents import firing_rates, latent_tiles, top_images
from deltaprop.plots.paths import strongest_paths
from deltaprop.plots.ranking import precision_recall_curve, roc_curve
from deltaprop.plots.weights import weight_matrix, weight_tiles

__all__ = [
    "calibration",
    "column_importances",
    "confusion_matrix",
    "firing_rates",
    "latent_tiles",
    "learning_curves",
    "learning_speed",
    "network_diagram",
    "precision_recall_curve",
    "residuals",
    "roc_curve",
    "strongest_paths",
    "top_images",
    "training_log",
    "waterfall",
    "weight_matrix",
    "weight_tiles",
]

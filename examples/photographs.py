"""Patches of scikit-learn's two sample photographs, with UFLDL's preprocessing."""

import numpy as np
from sklearn.datasets import load_sample_images
from sklearn.feature_extraction.image import extract_patches_2d

PATCH_SIZE = 8
CUTOFF_FREQUENCY = (
    0.25  # f₀, in cycles per pixel. At 0.4, some latents learn a checkerboard artifact of these photographs.
)


def sample_patches(images: list[np.ndarray], row_count: int, seed: int) -> np.ndarray:
    """Sample the same number of patches from each image, at random positions."""
    patches_per_image, rng = -(-row_count // len(images)), np.random.RandomState(seed)
    patch_arrays = [
        extract_patches_2d(image, (PATCH_SIZE, PATCH_SIZE), max_patches=patches_per_image, random_state=rng)
        for image in images
    ]
    return np.concatenate(patch_arrays)[:row_count].reshape(row_count, -1)


def whiten_image(image: np.ndarray) -> np.ndarray:
    """Apply the filter f exp(-(f / f₀)⁴), which flattens the spectrum and removes high-frequency noise."""
    f = np.hypot(np.fft.fftfreq(image.shape[0])[:, None], np.fft.fftfreq(image.shape[1]))
    filtered = np.fft.ifft2(np.fft.fft2(image) * f * np.exp(-((f / CUTOFF_FREQUENCY) ** 4))).real
    return filtered / filtered.std()


def sample_gray_patches(row_count: int, seed: int) -> np.ndarray:
    """Return whitened patches, clipped at three standard deviations and scaled to [0.1, 0.9] for a sigmoid decoder."""
    x = sample_patches([whiten_image(image.mean(axis=2)) for image in load_sample_images().images], row_count, seed)
    x -= x.mean(axis=1, keepdims=True)
    return 0.5 + 0.4 * np.clip(x / (3 * x.std()), -1, 1)


def sample_color_patches(row_count: int, seed: int) -> np.ndarray:
    """Return patches in [0, 1], with interleaved RGB channels."""
    return sample_patches(load_sample_images().images, row_count, seed) / 255

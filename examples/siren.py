"""Fit a photograph with a SIREN (Sitzmann et al., 2020): sine layers that map a pixel's position to its color."""

import argparse

import numpy as np
from matplotlib.image import imsave
from sklearn.datasets import load_sample_image

import deltaprop as dp


def compute_psnr(image: np.ndarray, approximation: np.ndarray) -> float:
    """Return the peak signal-to-noise ratio in dB, for values in [0, 1]."""
    return -10 * np.log10(np.mean((image - approximation) ** 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stride", type=int, default=2, help="use every n-th row and column of the 427 x 640 pixels")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument("--plot", help="write the photograph and the fit, side by side, to this image file")
    arguments = parser.parse_args()

    image = load_sample_image("flower.jpg")[:: arguments.stride, :: arguments.stride] / 255
    axes = np.meshgrid(*(np.linspace(-1, 1, size) for size in image.shape[:2]), indexing="ij")
    positions, colors = np.stack(axes, axis=-1).reshape(-1, 2), image.reshape(-1, 3)

    network = dp.Network([2, 128, 128, 128, 3], activation="sine", output="identity", seed=0)
    network.fit(positions, colors, optimizer=dp.Adam(5e-4), batch_size=1024, epochs=arguments.epochs)
    fitted = network.predict(positions).reshape(image.shape).clip(0, 1)

    print(f"PSNR of the mean color, in dB: {compute_psnr(image, colors.mean(axis=0)):.1f}")
    print(f"PSNR of the SIREN, in dB: {compute_psnr(image, fitted):.1f}")
    if arguments.plot:
        imsave(arguments.plot, np.hstack([image, fitted]))


if __name__ == "__main__":
    main()

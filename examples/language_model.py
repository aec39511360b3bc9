"""Train a sparse autoencoder on a causal language model, evaluate it on held-out text, and write a feature browser.

Needs `pip install 'deltaprop[transformers]'`. The cached activations take 3 kB a token for distilgpt2.
"""

import tempfile
from argparse import ArgumentParser
from pathlib import Path

import deltaprop as dp


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("training", type=Path, help="a text file, preferably of at least 1 MB")
    parser.add_argument("validation", type=Path, help="another text file")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name or a directory")
    parser.add_argument("--hook", default="transformer.h.2", help="the module whose output is read")
    parser.add_argument("--latents", type=int, default=4096)
    parser.add_argument("-k", type=int, default=32)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as directory:
        training = dp.ModelActivations(
            arguments.model, arguments.training, arguments.hook, max_tokens=262_144, cache_directory=directory
        )
        sae = dp.SparseAutoencoder(
            arguments.latents, dp.TopK(arguments.k), max_rows=4 * training.n_rows, random_state=0
        )
        sae.fit(training).save("sae.safetensors")

    validation = dp.ModelActivations(training.model, arguments.validation, arguments.hook, max_tokens=32_768)
    print(sae.evaluate(validation))
    dp.write_report(sae, "features.html", validation)


if __name__ == "__main__":
    main()

"""Fine-tune the bundled `small` on a directory, and compare both models on the held-out images."""

import argparse

from gaussiantoken import GaussianTokenizer, evaluate, train

DEFAULT_OVERRIDES = ["train.init_from=small", "train.steps=500", "train.learning_rate=5e-4"]


def main() -> tuple[float, float]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", help="a directory of images")
    parser.add_argument("output_directory", help="a new directory, from which the fine-tuned model can then be loaded")
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="such as train.decoder_only=true")
    options = parser.parse_args()

    train("small", options.data, options.output_directory, overrides=[*DEFAULT_OVERRIDES, *options.overrides])

    base, tuned = (GaussianTokenizer.from_pretrained(name) for name in ("small", options.output_directory))
    # `evaluate` selects the held-out images by a model's provenance, so this gives both models the same images.
    base.provenance = tuned.provenance
    before, after = (evaluate(model, options.data, metrics=["psnr"]) for model in (base, tuned))
    print(f"PSNR went from {before['psnr']:.2f} to {after['psnr']:.2f} dB on {after['count']} held-out images")
    return before["psnr"], after["psnr"]


if __name__ == "__main__":
    main()

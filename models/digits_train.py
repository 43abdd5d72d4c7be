"""Trains digits.safetensors, and sets ten unseen samples aside in digits_samples.safetensors.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits", by E. Alpaydin and
C. Kaynak (1998), from the UCI Machine Learning Repository, under CC BY 4.0.
"""

from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

FOLDER = Path(__file__).parent
WHITE = 16  # the greatest value of a pixel


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    seen, unseen, seen_digits, unseen_digits = train_test_split(
        pixels, digits, test_size=0.2, stratify=digits, random_state=0
    )
    network = MLPClassifier((64,), max_iter=1000, random_state=0).fit(seen / WHITE, seen_digits)
    print(f"right on {network.score(unseen / WHITE, unseen_digits):.1%} of {len(unseen)} unseen")

    weights = {}
    for i, name in enumerate(("hidden", "output")):
        weights[f"{name}.weight"] = np.ascontiguousarray(network.coefs_[i].T, np.float32)
        weights[f"{name}.bias"] = network.intercepts_[i].astype(np.float32)
    save_file(weights, FOLDER / "digits.safetensors")

    first_of_each = [np.flatnonzero(unseen_digits == digit)[0] for digit in range(10)]
    samples = unseen[first_of_each].reshape(10, 8, 8).astype(np.uint8)
    save_file({"pixels": samples}, FOLDER / "digits_samples.safetensors")


if __name__ == "__main__":
    main()

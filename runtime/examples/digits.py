"""Reads a digit from Python.

ingot build models/digits.ingot --weights models/digits.safetensors -D B=1 -o out/digits
python runtime/examples/digits.py out/digits
"""

import sys

import numpy as np

import ingot

PICTURE = [
    "  ##### ",
    "     ## ",
    "    ##  ",
    "  ##### ",
    "   ##   ",
    "   ##   ",
    "  ##    ",
    "  ##    ",
]


def main(build: str) -> None:
    pixels = np.array([[[16 * (mark == "#") for mark in row] for row in PICTURE]], np.uint8)
    with ingot.load(build) as model:
        digit, confidence = model.classify(pixels)
    print(f"{digit[0]}, with confidence {confidence[0]:.2f}")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "out/digits")

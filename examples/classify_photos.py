"""Labels the photographs in a folder, with an ImageNet classifier that takes 3 × 224 × 224 pixels.

python examples/classify_photos.py resnet50.onnx labels.txt photos/
"""

import argparse
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import plait
import plait.data

MEAN, DEVIATION = np.float32([0.485, 0.456, 0.406]), np.float32([0.229, 0.224, 0.225])


def is_photo(path):
    return Path(path).suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")


def pixels(path):
    with Image.open(path) as photo:
        square = ImageOps.fit(ImageOps.exif_transpose(photo).convert("RGB"), (224, 224))
    return ((np.asarray(square, np.float32) / 255 - MEAN) / DEVIATION).transpose(2, 0, 1)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("labels", help="a file with the name of each class on a line")
    parser.add_argument("folder")
    arguments = parser.parse_args()

    labels = list(plait.data.from_lines(arguments.labels))
    paths = plait.data.from_files(arguments.folder).filter(is_photo)
    with plait.load(arguments.model) as model:
        # The pipeline finds out by itself how many threads should decode.
        logits = paths.map(pixels).batch(32).infer(model).unbatch()
        for path, scores in zip(paths, logits, strict=True):
            print(f"{path}: {labels[scores.argmax()]}")


if __name__ == "__main__":
    main()

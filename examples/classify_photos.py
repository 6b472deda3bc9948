"""Labels the photographs in a folder. The model's own files give its labels and its preprocessing.

python examples/classify_photos.py hf://microsoft/resnet-50 photos/

That model needs PyTorch and transformers for its first load. An export to ONNX needs neither.
"""

import argparse
from pathlib import Path

import plait.data
from plait.tasks import Classifier


def is_photo(path):
    return Path(path).suffix.lower() in (".jpg", ".jpeg", ".png", ".webp")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a hub address, a folder or a file")
    parser.add_argument("folder")
    arguments = parser.parse_args()

    paths = plait.data.from_files(arguments.folder).filter(is_photo)
    with Classifier(arguments.model) as classifier:
        labels = paths.batch(64).map(classifier).unbatch()
        for path, (best,) in zip(paths, labels, strict=True):
            print(f"{path}: {best.label}")


if __name__ == "__main__":
    main()

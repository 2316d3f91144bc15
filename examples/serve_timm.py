"""Answer requests for the classes of images with a timm model, from several threads.

    python examples/serve_timm.py [--model resnet18.a1_in1k] [--random-weights] [IMAGE ...]

The weights are downloaded from the Hugging Face hub. Without any images, it classifies scikit-learn's two photographs.
"""

import argparse
import time
from concurrent.futures import ThreadPoolExecutor

import timm
import torch
from PIL import Image


class Classifier:
    def __init__(self, name: str, pretrained: bool) -> None:
        model = timm.create_model(name, pretrained=pretrained).eval()
        self._prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
        self._model = torch.compile(model, backend="slidewin", options={"freeze": True})
        self._names = timm.data.ImageNetInfo(timm.data.infer_imagenet_subset(model) or "imagenet-1k")
        self.classify(Image.new("RGB", (256, 256)))  # the first call compiles, so no request should be the first

    def classify(self, image: Image.Image) -> tuple[str, float]:
        """The likeliest class, and its probability. Any thread may call this at any time."""
        with torch.inference_mode():
            probability, index = self._model(self._prepare(image.convert("RGB"))[None])[0].softmax(0).max(0)
        return self._names.index_to_description(int(index)), float(probability)


def sample_images() -> list[str]:
    from sklearn.datasets import load_sample_images

    return load_sample_images().filenames


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("images", nargs="*", metavar="IMAGE")
    parser.add_argument("--model", default="resnet18.a1_in1k", help="any of timm's that has ImageNet's classes")
    parser.add_argument("--random-weights", action="store_true", help="download nothing")
    args = parser.parse_args()
    classifier = Classifier(args.model, pretrained=not args.random_weights)

    def answer(path: str) -> str:
        start = time.perf_counter()
        with Image.open(path) as image:
            name, probability = classifier.classify(image)
        return f"{path}: {name} ({probability:.0%}), in {(time.perf_counter() - start) * 1e3:.0f} ms"

    with ThreadPoolExecutor(2) as threads:
        print(*threads.map(answer, args.images or sample_images()), sep="\n")


if __name__ == "__main__":
    main()

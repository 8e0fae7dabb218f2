from sklearn.datasets import load_digits

from fedtide.tasks import digits


def test_the_two_splits_are_scikit_learns_digits():
    splits = [digits._load(split) for split in ("train", "test")]
    found = [
        (image.flatten().tolist(), int(label))
        for images in splits
        for image, label in zip(images.pixels, images.labels, strict=True)
    ]
    pixels, labels = load_digits(return_X_y=True)
    assert sorted(found) == sorted(zip(pixels.tolist(), labels.tolist(), strict=True))

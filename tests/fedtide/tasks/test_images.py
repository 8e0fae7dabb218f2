import gzip
import hashlib
import struct
import tarfile
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pooch
import pytest
import torch

from fedtide.tasks import cifar10, digits, fashion_mnist
from fedtide_proto.errors import InputError
from fedtide_proto.messages.training import LocalWork
from support import require
from support.training import distance, evaluator_of, start, train, trainer_of

ROSTER = {"clients": ["a", "b", "c"], "seed": 0}


@pytest.fixture
def fashion(tmp_path):
    """Twenty images a split, of which image n has label n mod 10 and every pixel n."""
    for prefix in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 20, 28, 28) + bytes(n for n in range(20) for _ in range(784))
        labels = struct.pack(">2I", 0x801, 20) + bytes(n % 10 for n in range(20))
        (tmp_path / f"{prefix}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (tmp_path / f"{prefix}-labels-idx1-ubyte.gz").write_bytes(gzip.compress(labels))
    return tmp_path


@pytest.fixture
def cifar(tmp_path):
    """Four records a file: a label, then planes of red 255, green 0 and blue equal to the row."""
    folder = tmp_path / "cifar-10-batches-bin"
    folder.mkdir()
    pixels = bytes([255] * 1024 + [0] * 1024 + [row for row in range(32) for _ in range(32)])
    for number, name in enumerate(cifar10.FILES["train"] + cifar10.FILES["test"]):
        (folder / name).write_bytes((bytes([number]) + pixels) * 4)
    return folder


@pytest.mark.parametrize(
    ("module", "model", "parameters"),
    [
        (fashion_mnist, "linear", 785 * 10),
        (fashion_mnist, "mlp", 785 * 64 + 65 * 10),
        (fashion_mnist, "cnn", 228_586),
        (cifar10, "cnn", 76 * 32 + 801 * 64 + 4097 * 512 + 513 * 128 + 129 * 10),
    ],
)
def test_models_have_the_published_sizes_and_need_no_data(module, model, parameters, tmp_path):
    task = module.make_task(**ROSTER, model=model, data_dir=tmp_path / "absent")
    assert len(start(task).parameters) == parameters


@pytest.mark.parametrize(
    ("model", "engine"), [("linear", "stacked"), ("mlp", "stacked"), ("cnn", "accelerated")]
)
def test_digits_are_learnt_on_a_fast_engine(model, engine):
    task = digits.make_task(**ROSTER, model=model, partition="iid")
    trainer, state = trainer_of(task, together=True), start(task)
    trainer.prepare("a", LocalWork(1, 12, 16, 0.05))
    for round in range(1, 6):
        updates = trainer.train(state, LocalWork(round, 12, 16, 0.05), ROSTER["clients"])
        state.parameters.add_(sum(update.delta for update in updates) / 3)
    evaluation = evaluator_of(task).evaluate(state)
    assert trainer.engine == engine
    assert evaluation.metrics["accuracy"] > 0.75
    assert evaluation.examples + sum(update.examples for update in updates) == 1797


def test_debians_fashion_mnist_is_found():
    require(fashion_mnist.DEBIAN.is_dir(), "dataset-fashion-mnist")
    task = fashion_mnist.make_task(**ROSTER)
    assert sum(len(task.client_data(client)) for client in ROSTER["clients"]) == 60_000
    inputs, labels = task.test_data().take(torch.arange(10_000))
    assert labels.bincount().tolist() == [1000] * 10
    # FashionMNIST's published mean brightness.
    assert inputs.mean().item() * 0.3081 + 0.1307 == pytest.approx(0.286, abs=0.002)


@pytest.mark.parametrize("unpacked", [False, True])
def test_fashion_mnist_is_read_from_a_folder(fashion, unpacked):
    for path in list(fashion.iterdir()) * unpacked:
        path.with_suffix("").write_bytes(gzip.decompress(path.read_bytes()))
        path.unlink()
    image, label = fashion_mnist.make_task(**ROSTER, data_dir=fashion).test_data()[13]
    torch.testing.assert_close(image, torch.full((1, 28, 28), (13 / 255 - 0.1307) / 0.3081))
    assert label == 3


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("images-idx3", None, "has no t10k-images"),
        ("images-idx3", b"<html>", "cannot be read"),
        ("images-idx3", gzip.compress(bytes(5000))[:-9], "cannot be read"),
        ("images-idx3", gzip.compress(struct.pack(">4I", 0x803, 20, 28, 28)), "cannot be read"),
        ("labels-idx1", gzip.compress(struct.pack(">2I", 0x801, 1) + b"\0"), "does not hold the labels"),
    ],
    ids=["missing", "not gzip", "cut gzip", "no pixels", "other labels"],
)
def test_bad_fashion_mnist_files_get_a_message(fashion, name, content, message):
    path = fashion / f"t10k-{name}-ubyte.gz"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        fashion_mnist.make_task(**ROSTER, data_dir=fashion).test_data()


def test_a_download_is_checked_and_then_served_from_the_cache(fashion, monkeypatch):
    sums = {path.stem: hashlib.sha256(path.read_bytes()).hexdigest() for path in fashion.iterdir()}
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(pooch, "os_cache", lambda name: fashion / "cache")
    monkeypatch.setattr(fashion_mnist, "DEBIAN", fashion / "absent")
    monkeypatch.setattr(fashion_mnist, "_load", fashion_mnist._load.__wrapped__)
    task = fashion_mnist.make_task(**ROSTER)
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=fashion)) as server:
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}")
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            with pytest.raises(InputError, match=r"(?s)SHA256.*data_dir"):
                task.test_data()
            monkeypatch.setattr(fashion_mnist, "SHA256", sums)
            assert len(task.test_data()) == 20
        finally:
            server.shutdown()
    assert len(task.test_data()) == 20


@pytest.mark.parametrize("where", ["folder", "parent", "archive"])
def test_cifar10_is_read_from_the_binary_release(cifar, where):
    data_dir = {"folder": cifar, "parent": cifar.parent, "archive": cifar.parent / "downloads"}[where]
    if where == "archive":
        data_dir.mkdir()
        with tarfile.open(data_dir / cifar10.ARCHIVE, "w:gz") as archive:
            archive.add(cifar, cifar.name)
    task = cifar10.make_task(**ROSTER, data_dir=data_dir)
    labels = [int(label) for client in ROSTER["clients"] for _, label in task.client_data(client)]
    assert np.bincount(labels).tolist() == [4] * 5
    image, label = task.test_data()[0]
    expected = (np.array([255, 0, 7]) / 255 - cifar10.MEAN) / cifar10.DEVIATION
    assert (image[:, 7, 20].tolist(), label) == (pytest.approx(expected), 5)


def test_cifar10_trains_with_augmentation(cifar):
    task, work = cifar10.make_task(**ROSTER, data_dir=cifar), LocalWork(1, 2, 4, 0.001)
    engine, (update,) = train(task, work, ["a"])
    assert engine == "accelerated"
    assert distance(update.delta, train(task, work, ["a"], engine="single")[1][0].delta) < 1e-2
    plain = cifar10.make_task(**ROSTER, data_dir=cifar, augment=False)
    assert distance(update.delta, train(plain, work, ["a"])[1][0].delta) > 0.1


def test_augmentation_gives_every_crop_and_mirror_image_and_nothing_else():
    image = torch.arange(3.0 * 36).view(3, 6, 6)
    padded = (-torch.tensor(cifar10.MEAN) / torch.tensor(cifar10.DEVIATION)).view(3, 1, 1).repeat(1, 14, 14)
    padded[:, 4:10, 4:10] = image
    crops = [padded[:, top : top + 6, left : left + 6] for top in range(9) for left in range(9)]
    found = cifar10.crop_and_flip(image.expand(3000, 3, 6, 6), torch.Generator().manual_seed(0))
    expected = {variant.numpy().tobytes() for crop in crops for variant in (crop, crop.flip(2))}
    assert {crop.numpy().tobytes() for crop in found} == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "has neither test_batch.bin"), (bytes(3000), "cannot be read"), (b"\n" * 3073, "above 9")],
    ids=["missing", "cut", "label"],
)
def test_bad_cifar10_files_get_a_message(cifar, content, message):
    path = cifar / "test_batch.bin"
    path.unlink() if content is None else path.write_bytes(content)
    with pytest.raises(InputError, match=message):
        cifar10.make_task(**ROSTER, data_dir=cifar).test_data()


@pytest.mark.parametrize("option", [{"alpha": 0}, {"alpha": float("nan")}, {"examples_per_client": 0}])
def test_an_option_out_of_range_gets_a_message(option):
    with pytest.raises(InputError, match=next(iter(option))):
        digits.make_task(**ROSTER, **option)


@pytest.mark.parametrize(("task", "zeroed"), [(fashion_mnist, 3), (cifar10, 4)])
def test_zero_biases_leaves_only_the_last_layer_a_bias(task, zeroed):
    model = task.make_task(**ROSTER, model="cnn", zero_biases=True).model()
    biases = [bool(bias.any()) for name, bias in model.named_parameters() if name.endswith("bias")]
    assert biases == [False] * zeroed + [True]

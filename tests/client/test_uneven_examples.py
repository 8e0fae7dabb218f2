"""Examples that cannot be stacked: images of many sizes, a detector's boxes, and graphs."""

import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

import fedtide

DRAWS = torch.Generator().manual_seed(0)
IMAGES = [torch.randn(1, size, size, generator=DRAWS) for size in (8, 9, 13, 10, 12, 8)]


def simulate(out, overrides=(), rounds=2, **fields):
    experiment = {"rounds": rounds, "clients": {"count": 1}, "local": {"epochs": 1, "lr": 0.2}}
    return fedtide.simulate(experiment, overrides=dict(overrides), task=fedtide.Task(**fields), out=out)


@pytest.mark.parametrize("loader", [False, True])
def test_masks_of_many_sizes_give_the_loss_over_all_pixels(tmp_path, loader):
    pairs = [(image, (image > 0).float()) for image in IMAGES]
    data = DataLoader(pairs, batch_size=1) if loader else pairs
    result = simulate(
        tmp_path,
        {"local.batch_size": 1},
        model=lambda: nn.LazyConv2d(1, 1),
        loss=F.binary_cross_entropy_with_logits,
        client_data=lambda client: data,
        test_data=lambda: data,
        metrics={"peak": lambda output, target: output.max()},
    )
    outputs = [result.model()(image).detach().flatten() for image in IMAGES]
    masks = torch.cat([mask.flatten() for _, mask in pairs])
    assert result.metrics["loss"] == pytest.approx(
        F.binary_cross_entropy_with_logits(torch.cat(outputs), masks).item(), rel=1e-5
    )
    assert result.metrics["peak"] == pytest.approx(
        torch.stack([own.max() for own in outputs]).mean().item(), rel=1e-5
    )


def test_labels_of_images_of_many_sizes_give_exact_metrics(tmp_path):
    labels = [0, 1, 1, 0, 1, 0]
    data = DataLoader(list(zip(IMAGES, labels, strict=True)), batch_size=1)
    result = simulate(
        tmp_path,
        model=lambda: nn.Sequential(nn.Conv2d(1, 2, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten()),
        loss=F.cross_entropy,
        client_data=lambda client: data,
        client_test_data=lambda client: data,
        metrics={"auc": lambda output, target: roc_auc_score(target, output[:, 1])},
    )
    scores = torch.cat([result.model()(image[None]).detach() for image in IMAGES])
    assert result.metrics["auc"] == roc_auc_score(labels, scores[:, 1])
    assert result.metrics["loss"] == pytest.approx(
        F.cross_entropy(scores, torch.tensor(labels)).item(), rel=1e-5
    )


def test_training_on_such_images_in_batches_says_what_to_do(tmp_path):
    with pytest.raises(fedtide.InputError, match=r"differ in shape.*`collate`"):
        simulate(
            tmp_path,
            model=lambda: nn.Conv2d(1, 1, 1),
            loss=F.mse_loss,
            client_data=lambda _: [(x, x) for x in IMAGES],
        )


class Detector(nn.Module):
    """As torchvision's: its losses in train mode, and in eval mode only what it has found."""

    def __init__(self, **more):
        super().__init__()
        self.box, self.score = nn.Parameter(torch.zeros(4)), nn.Parameter(torch.zeros(()))
        self.dropout, self.more = nn.Dropout(1.0), more

    def forward(self, images, targets=None):
        if not self.training:
            return [{"boxes": self.box.expand(len(image[0]) - 8, 4)} for image in images]
        boxes = torch.stack([target["boxes"].mean(0) for target in targets])
        kept = self.dropout(torch.ones(()))
        return {
            "regression": (self.box - boxes).square().sum(1).mean(),
            "classes": (self.score - 1) ** 2 + kept,
        } | self.more


def detect(out, model):
    data = [
        (image, {"boxes": torch.full((len(image[0]), 4), 2.0 * (n % 2))}) for n, image in enumerate(IMAGES)
    ]
    return simulate(
        out,
        {"evaluation.batch_size": 4},
        rounds=25,
        model=model,
        client_data=lambda client: data,
        test_data=lambda: data,
        collate=lambda examples: tuple(zip(*examples, strict=True)),
        metrics={"found": lambda output, target: sum(len(own["boxes"]) for own in output)},
    )


def test_a_detector_trains_on_the_sum_of_its_losses_and_is_evaluated_without_dropout(tmp_path):
    result = detect(tmp_path, Detector)
    assert [*result.model().box.tolist(), result.model().score.item()] == pytest.approx([1] * 5, abs=1e-3)
    assert (result.metrics["loss"], result.metrics["found"]) == pytest.approx((4 + 1, 12), abs=1e-3)


def test_a_dict_with_more_than_losses_is_told_where_to_put_its_loss(tmp_path):
    with pytest.raises(fedtide.InputError, match=r'among regression, classes, maps.*under the key "loss"'):
        detect(tmp_path, lambda: Detector(maps=torch.zeros(3)))


class Graphs:
    """What torch_geometric's DataLoader makes of several graphs."""

    num_graphs = property(lambda self: int(self.batch.max()) + 1)

    def __init__(self, graphs):
        self.x = torch.cat([nodes for nodes, _ in graphs])
        self.batch = torch.cat([torch.full([len(nodes)], n) for n, (nodes, _) in enumerate(graphs)])
        self.y = torch.tensor([label for _, label in graphs])


class ByAttributes(nn.Linear):
    def forward(self, x, batch):
        return torch.zeros(int(batch.max()) + 1, 2).index_add(0, batch, super().forward(x))


class ByGraph(ByAttributes):
    def forward(self, batch):
        return super().forward(batch.x, batch.batch)


def on_graphs(out, model, collate=Graphs):
    data = DataLoader(
        [(torch.full((1 + n % 3, 1), n % 2 - 0.5), n % 2) for n in range(12)], 5, collate_fn=collate
    )
    return simulate(
        out,
        rounds=10,
        model=lambda: model(1, 2),
        loss=F.cross_entropy,
        client_data=lambda _: data,
        test_data=lambda: data,
    )


@pytest.mark.parametrize("model", [ByAttributes, ByGraph])
def test_a_loader_of_graphs_trains(tmp_path, model):
    assert on_graphs(tmp_path, model).metrics["accuracy"] == 1


@pytest.mark.parametrize(
    ("collate", "message"),
    [(type("Masked", (Graphs,), {"train_mask": True}), "train_mask"), (len, "DataLoader's `collate_fn`")],
)
def test_batches_that_cannot_be_used_as_they_are_get_advice(tmp_path, collate, message):
    with pytest.raises(fedtide.InputError, match=message):
        on_graphs(tmp_path, ByGraph, collate)

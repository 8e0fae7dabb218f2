"""A text classifier over phones that each hold their owner's messages.

It shows raw text turned into dict inputs by `collate`, a metric of one's own, and evaluation on each
client's held-out messages, so that the server needs no data.
"""

import random
import zlib

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from fedtide import Task

TOPICS = [
    ["train", "ticket", "platform", "flight", "hotel", "delay", "luggage"],
    ["dinner", "recipe", "oven", "bread", "soup", "spicy", "market"],
    ["meeting", "deadline", "report", "client", "slides", "budget", "office"],
    ["match", "goal", "coach", "league", "training", "score", "team"],
]
FILLERS = ["the", "a", "is", "my", "today", "tomorrow", "late", "great", "see", "you"]
# Words are hashed into buckets, so the clients need not pool a vocabulary.
BUCKETS = 512
PADDING = 0


class BagOfWords(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(BUCKETS, width)
        self.output = nn.Linear(width, len(TOPICS))

    def forward(self, tokens: Tensor, mask: Tensor) -> Tensor:
        words = self.embedding(tokens) * mask[..., None]
        return self.output(words.sum(1) / mask.sum(1, keepdim=True).sqrt())


def collate(examples: list[tuple[str, int]]) -> tuple[dict[str, Tensor], Tensor]:
    """The dict's keys are the arguments of the model's `forward`."""
    texts, topics = zip(*examples, strict=True)
    # Python's own hash() differs from one process to the next.
    ids = [[1 + zlib.crc32(word.encode()) % (BUCKETS - 1) for word in text.split()] for text in texts]
    tokens = pad_sequence(list(map(torch.tensor, ids)), batch_first=True, padding_value=PADDING)
    return {"tokens": tokens, "mask": (tokens != PADDING).float()}, torch.tensor(topics)


def top_two(output: Tensor, target: Tensor) -> Tensor:
    """The share of a batch whose topic is among the two best guesses."""
    return (output.topk(2).indices == target[:, None]).any(1).float().mean()


def messages(client: str, split: str, count: int) -> list[tuple[str, int]]:
    """Made-up (text, topic) pairs, mostly on the owner's favourite topic. Read your own files here."""
    draw = random.Random(f"{client}/{split}")
    favourite = sum(client.encode()) % len(TOPICS)
    pairs = []
    for _ in range(count):
        topic = favourite if draw.random() < 0.7 else draw.randrange(len(TOPICS))
        words = draw.sample(TOPICS[topic], 3) + draw.choices(FILLERS, k=draw.randint(1, 6))
        pairs.append((" ".join(draw.sample(words, len(words))), topic))
    return pairs


def make_task(width: int = 32) -> Task:
    return Task(
        model=lambda: BagOfWords(width),
        loss=nn.functional.cross_entropy,
        collate=collate,
        metrics={"top_two": top_two},
        client_data=lambda client: messages(client, "train", 200),
        client_test_data=lambda client: messages(client, "test", 50),
    )

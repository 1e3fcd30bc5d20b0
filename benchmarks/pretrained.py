"""The memory that fine-tuning a pretrained encoder takes: `python -m benchmarks.pretrained [frozen|private]`.

Three learners share the last layer of all-MiniLM-L6-v2 and have a head each. The layers below are frozen, or are
trained in private. It needs `transformers`, and downloads the model.
"""

import resource
import sys

import numpy as np
import torch
from torch import nn
from transformers import AutoModel, AutoTokenizer

import mpfl

NAME = "sentence-transformers/all-MiniLM-L6-v2"
WORDS = ["awful", "dull", "broken", "rude"], ["lovely", "superb", "kind", "fine"]


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.head = AutoModel.from_pretrained(NAME, add_pooling_layer=False), nn.Linear(384, 2)

    def forward(self, batch):
        return self.head(self.encoder(batch["input_ids"], batch["attention_mask"]).last_hidden_state.mean(1))


def reviews(subject, tokenizer):
    labels = np.arange(32) % 2
    texts = [f"the {subject} was {WORDS[label][row // 2 % 4]}" for row, label in enumerate(labels)]
    return dict(tokenizer(texts, padding=True, return_tensors="np")) | {"label": labels}


def loss(model, others, batch):
    return nn.functional.cross_entropy(model(batch), batch["label"]) + 0.05 * mpfl.distance(model, others)


def accuracy(model, batch):
    return (model(batch).argmax(1) == batch["label"]).float().mean()


def peak():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


if __name__ == "__main__":
    torch.set_num_threads(1)
    model, tokenizer = Classifier(), AutoTokenizer.from_pretrained(NAME)
    frozen = None if sys.argv[1:] == ["private"] else ["encoder.embeddings", "encoder.encoder.layer.[0-4]"]
    options = {"share": "encoder.encoder.layer.5", "frozen": frozen, "metrics": accuracy}
    unseen = reviews("journey", tokenizer)
    learners = [
        mpfl.Learner(loss, model, reviews(subject, tokenizer), validation=unseen, **options)
        for subject in ("film", "meal", "hotel")
    ]
    game, before = mpfl.Game(learners, mpfl.Mean()), peak()
    result = mpfl.solve(game, mpfl.train(learning_rate=3e-4, local_steps=3, batch_size=8), max_rounds=4)
    print(f"{sum(each.numel() for each in model.parameters()):,} weights, {game.roster.sizes[0]:,} shared")
    print(f"{result.message}; {(result.bits_up + result.bits_down) / 8e6:.1f} MB sent")
    print(f"peak memory: {before:.0f} MB with the model loaded, {peak():.0f} MB after training")

"""Models for per-example gradients. Each gives a loss for one example, and its arguments."""

import torch
import torch.nn.functional as F
from torch import nn


def _classifying(build, *shape):
    torch.manual_seed(0)
    model = build()

    def loss(params, x, label):
        logits = torch.func.functional_call(model, params, x[None])
        return F.cross_entropy(logits, label[None])

    params = {name: param.detach() for name, param in model.named_parameters()}
    return loss, (params, torch.randn(shape), torch.randint(10, shape[:1]))


def mlp():
    def build():
        hidden = [nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()]
        return nn.Sequential(*hidden, nn.Linear(256, 10))

    return _classifying(build, 256, 256)


def cnn():
    def build():
        first = [nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2)]
        second = [nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)]
        return nn.Sequential(*first, *second, nn.Flatten(), nn.Linear(64 * 36, 10))

    return _classifying(build, 128, 3, 32, 32)


def transformer_block():
    def build():
        block = nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
        return nn.Sequential(block, nn.Flatten(), nn.Linear(128 * 32, 10))

    return _classifying(build, 64, 32, 128)

"""Unmodified models: outputs and per-example gradients equal the loop, with no fallback."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.func import functional_call, stack_module_state

import lanewise as lw
from tests.oracle import assert_equals_loop, assert_same, loop

LANES = 4


def _check(model, forward, *batches):
    model.double().eval()
    params = {name: param.detach() for name, param in model.named_parameters()}

    def output(params, *example):
        return forward(
            lambda *args, **kwargs: functional_call(model, params, args, kwargs), *example
        )

    def loss(params, *example):
        return output(params, *example).tanh().sum()

    def by_autograd(params, *example):
        own = {name: param.clone().requires_grad_() for name, param in params.items()}
        found = torch.autograd.grad(loss(own, *example), list(own.values()), materialize_grads=True)
        return dict(zip(own, found, strict=True))

    in_dims, close = (None, *[0] * len(batches)), {"atol": 1e-6, "rtol": 1e-5}
    assert_same(
        lw.vmap(output, in_dims)(params, *batches), loop(output, in_dims)(params, *batches), **close
    )
    want = loop(by_autograd, in_dims)(params, *batches)
    assert_same(lw.vmap(lw.grad(loss), in_dims)(params, *batches), want, **close)


SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 30}


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        ("distilbert", {"hidden_dim": 32}),
        ("bert", {"intermediate_size": 32}),
        ("gpt2", {"bos_token_id": 0, "eos_token_id": 0}),
        ("llama", {"intermediate_size": 32}),
    ],
)
def test_language_models_with_a_padding_mask(kind, sizes, attention):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(kind, **SIZES, **sizes)
    model = transformers.AutoModel.from_config(config, attn_implementation=attention)
    tokens = torch.randint(30, (LANES, 6))
    mask = (torch.arange(6) < torch.tensor([6, 2, 6, 4])[:, None]).long()

    def forward(call, tokens, mask):
        return call(tokens[None], attention_mask=mask[None]).last_hidden_state

    _check(model, forward, tokens, mask)


def test_resnet():
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=4, hidden_sizes=[8, 16], depths=[1, 1])
    images = torch.randn(LANES, 3, 16, 16, dtype=torch.float64)
    _check(transformers.ResNetModel(config), lambda call, x: call(x[None]).pooler_output, images)


@pytest.mark.parametrize("layer", [nn.LSTM, nn.GRU, nn.RNN])
def test_recurrent_layers(layer):
    model, x = layer(3, 4, num_layers=2, bidirectional=True), torch.randn(LANES, 5, 3).double()
    with torch.backends.cudnn.flags(enabled=False):  # cuDNN has no gradient in eval mode
        _check(model, lambda call, x: call(x)[0], x)


def test_transformer_layer():
    model = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0)
    _check(model, lambda call, x: call(x), torch.randn(LANES, 5, 8, dtype=torch.float64))


def test_an_ensemble_of_stacked_parameters():
    def build():
        return nn.Sequential(nn.Conv1d(2, 3, 3), nn.GroupNorm(1, 3), nn.Flatten(), nn.Linear(9, 2))

    members = [build().double() for _ in range(3)]

    def predict(params, x):
        return functional_call(members[0], params, x)

    args = stack_module_state(members)[0], torch.randn(4, 2, 5, dtype=torch.float64)
    assert_equals_loop(lw.vmap(predict, (0, None)), predict, args, (0, None))


def test_an_optimiser_trains_through_vmap():
    model, x = nn.Linear(2, 1), torch.randn(64, 2)
    optimiser = torch.optim.SGD(model.parameters(), 0.2)
    error = lw.compile(
        lw.vmap(lambda x: F.softplus(model(x)[0] - x[0]) if x[1] > 9 else (model(x)[0] - x[0]) ** 2)
    )
    for _ in range(40):
        optimiser.zero_grad()
        error(x).mean().backward()
        optimiser.step()
    assert_same(model.weight.detach(), torch.tensor([[1.0, 0]]), atol=1e-3, rtol=0)


def test_convolutions_with_a_bias():
    model = nn.Sequential(nn.Conv2d(2, 4, 2, groups=2), nn.Tanh(), nn.Conv2d(4, 1, 2))
    images = torch.randn(LANES, 3, 2, 4, 4, dtype=torch.float64)
    _check(model, lambda call, x: call(x), images)
    _check(model, lambda call, x: call(x[0]), images)

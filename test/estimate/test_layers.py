"""The estimated peak of single layers, where a kernel's own memory is most of it, against real runs."""

import pytest
import torch
from torch import nn, randn
from torch.nn import functional

import torch_ext
from torch_ext._torch import kernel_memory


def encoder(**options):
    return nn.TransformerEncoderLayer(64, 8, batch_first=True, **options)


def causal(length):
    return nn.Transformer.generate_square_subsequent_mask(length)


LAYERS = {
    "LSTM": lambda: (nn.LSTM(128, 128, 2), randn(32, 32, 128)),
    "bidirectional LSTM": lambda: (nn.LSTM(40, 100, bidirectional=True, batch_first=True), randn(32, 50, 40)),
    "GRU": lambda: (nn.GRU(64, 128), randn(8, 64, 64)),
    "encoder": lambda: (encoder(dim_feedforward=64), randn(2, 256, 64)),
    "wide encoder": lambda: (encoder(norm_first=True), randn(16, 32, 64)),
    "masked encoders": lambda: (nn.TransformerEncoder(encoder(), 2), randn(2, 256, 64), causal(256)),
    "decoder": lambda: (nn.TransformerDecoderLayer(64, 8, 64, batch_first=True), *randn(2, 2, 256, 64)),
    "attention": lambda: (nn.MultiheadAttention(64, 8, batch_first=True), *[randn(2, 256, 64)] * 3),
    "Conv1d": lambda: (nn.Conv1d(32, 64, 5, dilation=2), randn(16, 32, 1024)),
    "Conv2d": lambda: (nn.Conv2d(16, 32, 3, padding=1), randn(32, 16, 32, 32)),
    "Conv2d of one image": lambda: (nn.Conv2d(16, 32, 5, 2), randn(1, 16, 601, 128)),
    "Conv3d": lambda: (nn.Conv3d(8, 16, 3), randn(4, 8, 24, 24, 24)),
    "depthwise": lambda: (nn.Conv2d(32, 32, 3, groups=32), randn(16, 32, 32, 32)),
    "transposed": lambda: (nn.ConvTranspose2d(16, 16, 4, 2, 1), randn(2, 16, 256, 32)),
    "BatchNorm": lambda: (nn.BatchNorm2d(32), randn(8, 32, 32, 32)),
    "GroupNorm": lambda: (nn.GroupNorm(8, 32), randn(8, 32, 32, 32)),
    "LayerNorm": lambda: (nn.LayerNorm(512), randn(512, 1024).t()),
    "Linear": lambda: (nn.Linear(256, 256), randn(8, 256, 256)),
    "Embedding": lambda: (nn.Embedding(2000, 128), torch.randint(0, 2000, (64, 64))),
    "EmbeddingBag": lambda: (nn.EmbeddingBag(2000, 128), torch.randint(0, 2000, (256, 16))),
    "upsampling": lambda: (nn.Sequential(nn.PReLU(), nn.Upsample(scale_factor=2)), randn(8, 16, 32, 32)),
}


def training(layer):
    model, *inputs = layer()
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        result = model(*inputs)
        (result[0] if isinstance(result, tuple) else result).sum().backward()
        optimizer.step(), optimizer.zero_grad()


def evaluating(layer, mode=torch.no_grad):
    model, *inputs = layer()
    with mode():
        model.eval()(*inputs)


def inferring(layer):
    evaluating(layer, torch.inference_mode)


def assert_like_a_real_run(function):
    with torch_ext.profile(profile_memory=True, with_flops=True) as real:
        function()
    estimate = torch_ext.estimate(function)
    assert estimate.peak_memory()["cpu"] == pytest.approx(real.peak_memory()["cpu"], rel=0.1)
    flops = [sum(profile.totals("op")["flops"].to_pylist()) for profile in (estimate, real)]
    assert flops[0] == pytest.approx(flops[1], rel=0.1)


@pytest.mark.parametrize("use", [training, evaluating, inferring])
@pytest.mark.parametrize("layer", LAYERS)
def test_the_peak_is_within_a_tenth_of_a_real_runs(layer, use):
    assert_like_a_real_run(lambda: use(LAYERS[layer]))


@pytest.mark.parametrize("layer", ["LSTM", "Conv1d", "Conv2d", "Conv2d of one image", "transposed"])
def test_a_call_that_is_too_large_to_run_is_scaled_up_from_smaller_ones(layer, monkeypatch):
    monkeypatch.setattr(kernel_memory, "_LARGEST_CALL", 2 << 20)
    assert_like_a_real_run(lambda: training(LAYERS[layer]))


def test_huge_layers_are_estimated_without_their_memory():
    def function():
        nn.Conv2d(64, 64, 3, padding=1)(randn(4096, 64, 256, 256))
        evaluating(lambda: (encoder(), randn(1, 1 << 17, 64)))

    assert torch_ext.estimate(function).peak_memory()["cpu"] == pytest.approx(8 * 4 << 34, rel=0.01)


def test_loaded_weights_count(tmp_path):
    torch.save(nn.Linear(1024, 1024).state_dict(), tmp_path / "weights.pt")

    def function():
        model, weights = nn.Linear(1024, 1024), torch.load(tmp_path / "weights.pt")
        model.load_state_dict(weights)
        functional.relu(model(torch.ones(1024))).sum().backward()

    assert_like_a_real_run(function)

import pytest
import torch

from lanewise.compiler.lane import random
from lanewise.compiler.lane.functions import expand
from tests.compiler.lane.programs import pointwise, run

INT64 = [torch.int64] * 3


@pytest.mark.parametrize(
    ("word", "expected"),
    [
        (0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        (-1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox_gives_its_published_answers(word, expected):
    words = run(pointwise(lambda b, *xs: random.philox(*xs), *INT64), *torch.full((3, 1), word))
    assert [int(word) % 2**32 for word in words] == expected


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("varied", range(3), ids=["seed", "lane", "draw"])
@pytest.mark.parametrize(
    ("draw", "cdf"), [(random.uniform, lambda x: x), (random.normal, torch.special.ndtr)]
)
def test_draws_have_their_distribution(draw, cdf, varied, dtype):
    count = 2000
    inputs = torch.full((3, count), 7)
    inputs[varied] = torch.arange(count)
    (draws,) = run(expand(pointwise(lambda b, *xs: draw(*xs, dtype), *INT64)), *inputs)
    assert draws.dtype == dtype
    # Kolmogorov's statistic and the correlation of neighbours, each at about one in a thousand.
    assert (cdf(draws).sort().values - torch.arange(count) / count).abs().max() < 1.95 / count**0.5
    assert torch.stack([draws[1:], draws[:-1]]).corrcoef()[0, 1].abs() < 3.3 / count**0.5

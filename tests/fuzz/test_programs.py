"""Random programs against the loop. ``make fuzz`` sets PROGRAMS to run many."""

import os
import random

import pytest

from lanewise.compiler.plan import pointwise
from tests.fuzz.checks import EXTRAS, check
from tests.fuzz.programs import program_from

PROGRAMS = int(os.environ.get("PROGRAMS", 48))
PARTS = max(4, PROGRAMS // 250)


@pytest.mark.parametrize("part", range(PARTS))
def test_programs_equal_the_loop(part):
    hypothesis = pytest.importorskip("hypothesis")  # make test-cuda installs nothing
    st = pytest.importorskip("hypothesis.strategies")

    @hypothesis.seed(part)
    @hypothesis.settings(
        max_examples=PROGRAMS // PARTS,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        st.randoms(use_true_random=part % 4 > 0).map(program_from), st.sampled_from(EXTRAS)
    )
    def holds(program, extra):
        check(program, extra)

    holds()


@pytest.mark.parametrize("number", range(8))
def test_programs_on_each_back_end(number, back_end):
    check(program_from(random.Random(number)), None)


def test_a_planted_fault_is_found(monkeypatch):
    monkeypatch.setitem(pointwise._ON_INTEGERS, "gt", lambda a, b: a >= b)
    with pytest.raises(AssertionError):
        for number in range(200):
            check(program_from(random.Random(number)), None)

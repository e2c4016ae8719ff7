"""Measures one case, in a process of its own."""

import resource
import sys
import time

import numpy as np
import torch

from benchmarks.cases import CASES, OURS

_LEAST_TURNS, _MOST_TURNS, _SECONDS = 3, 25, 6
# Long enough for the last contender's threads to stop spinning.
_PAUSE = 0.03


def _timed(run, device, calls=1):
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        result = run()
    wait()
    return result, (time.perf_counter() - start) / calls


def _flat(answer):
    if isinstance(answer, dict):
        answer = list(answer.values())
    if isinstance(answer, tuple | list):
        return torch.cat([_flat(part) for part in answer])
    tensor = answer if torch.is_tensor(answer) else torch.tensor(np.asarray(answer))
    return tensor.detach().cpu().double().flatten()


def _check(name, case, answers):
    ours = answers[OURS]
    for peer, theirs in answers.items():
        close = torch.isclose(ours, theirs, case.tolerance, case.tolerance, equal_nan=True)
        if (share := 1 - close.double().mean().item()) > case.outliers:
            raise AssertionError(f"{name}: {share:.2%} of the answers differ from those of {peer}")


def race(name, device):
    """The best time of each contender that is installed, taking turns, and the case's targets."""
    case, runs, answers = CASES[name](device), {}, {}
    for contender, set_up in case.contenders.items():
        try:
            run = runs[contender] = set_up()
        except ImportError as error:
            print(f"{name}: without {contender} ({error})", file=sys.stderr)
            continue
        answers[contender] = _flat(getattr(run, "answer", lambda result: result)(run()))
    _check(name, case, answers)
    del answers
    times = {contender: [] for contender in runs}
    for turn in range(_MOST_TURNS):
        for contender, run in runs.items():
            spent = sum(times[contender]) * case.calls
            if turn < _LEAST_TURNS or spent < _SECONDS:
                time.sleep(_PAUSE)
                times[contender].append(_timed(run, device, case.calls)[1])
    return {contender: min(seconds) for contender, seconds in times.items()}, case.targets


def _peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def first_call(name, contender, device):
    """Its seconds, and by how much it raises the peak memory of a fresh process."""
    run = CASES[name](device).contenders[contender]()
    before = _peak_bytes(device)
    return _timed(run, device)[1], _peak_bytes(device) - before

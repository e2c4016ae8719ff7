"""Measures one case, in a process of its own."""

import os
import re
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks.cases import CASES, OURS

_LEAST_TURNS, _MOST_TURNS, _SECONDS = 3, 25, 6
# Long enough for the last contender's threads to stop spinning.
_PAUSE = 0.03
_CACHES = ("LANEWISE_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "DRJIT_CACHE_DIR")


def in_fresh_process(function, *args):
    with tempfile.TemporaryDirectory() as folder:
        # Dr.Jit keeps its kernels under HOME.
        os.environ.update(dict.fromkeys((*_CACHES, "HOME"), folder))
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            return pool.submit(function, *args).result()


def timed(run, device, calls=1):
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
                times[contender].append(timed(run, device, case.calls)[1])
    return {contender: min(seconds) for contender, seconds in times.items()}, case.targets


def _peak_bytes(device):
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return 1024 * int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def time_and_memory(run, device):
    """The seconds of one call, and the most bytes that it adds to the process. Needs Linux."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
    else:
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before = _peak_bytes(device)
    return timed(run, device)[1], _peak_bytes(device) - before


def first_call(name, contender, device):
    return time_and_memory(CASES[name](device).contenders[contender](), device)

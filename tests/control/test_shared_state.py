"""What a branch or loop changes for some lanes must not reach the others."""

import contextlib
import contextvars
import io
import queue
import random
import threading
import warnings
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import lanewise as lw
from tests.modes import in_modes, on_dims
from tests.oracle import assert_equals_loop

MODES = {
    "vmap": lw.vmap,
    "structured": lambda fn: lw.vmap(lw.structured(fn)),
    "compiled": lambda fn: lw.compile(lw.vmap(fn)),
}
under_vmap = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def check(mode, program):
    args = torch.randn(6, requires_grad=True), torch.tensor([0, 3, 1, 2, 0, 1])
    with warnings.catch_warnings(action="ignore", category=lw.FallbackWarning):
        assert_equals_loop(mode(program), program, args)


class Box:
    value = 1


def member_of_a_set(x, k):
    boxes = {Box()}
    if k > 1:
        for box in boxes:
            box.value = 5
    return x * sum(box.value for box in boxes)


def member_of_an_array(x, k):
    boxes = np.array([Box()])
    if k > 1:
        boxes[0].value = 5
    return x * boxes[0].value


def attribute_of_a_tensor(x, k):
    y = x * 2
    if k > 1:
        y.scale = 5
    return y * getattr(y, "scale", 1)


def attribute_of_a_local(x, k):
    local = threading.local()
    local.scale = 1
    if k > 1:
        local.scale = 5
    return x * local.scale


def attribute_of_an_exception(x, k):
    error = ValueError()
    error.code = 1
    if k > 1:
        error.code = 5
    return x * error.code


def a_bound_method(x, k):
    stack = []
    push = stack.append
    if k > 1:
        push(1)
    return x * len(stack)


def length_of_a_queue(x, k):
    waiting = queue.Queue()
    for step in range(k):
        waiting.put(step)
    return x * waiting.qsize()


def an_event(x, k):
    done = threading.Event()
    if k > 1:
        done.set()
    return x * done.is_set()


def a_text_buffer(x, k):
    text = io.StringIO()
    if k > 1:
        print("many", file=text)
    return x * len(text.getvalue())


def a_context_variable(x, k):
    scale = contextvars.ContextVar("scale", default=1)
    if k > 1:
        scale.set(5)
    return x * scale.get()


def a_python_generator(x, k):
    generator = random.Random(3)
    if k > 1:
        x = x + generator.random()
    return x + generator.random()


def a_sobol_engine(x, k):
    engine = torch.quasirandom.SobolEngine(1)
    if k > 1:
        engine.fast_forward(2)
    return x * engine.num_generated


def a_context_entered_in_a_branch(x, k):
    with contextlib.ExitStack() as stack:
        if k > 1:
            stack.enter_context(torch.no_grad())
        y = x * 3
    return y + x


@pytest.mark.cpu
@under_vmap
@pytest.mark.parametrize(
    "program",
    [
        member_of_a_set,
        member_of_an_array,
        attribute_of_a_tensor,
        attribute_of_a_local,
        attribute_of_an_exception,
        a_bound_method,
        length_of_a_queue,
        an_event,
        a_text_buffer,
        a_context_variable,
        a_python_generator,
        a_sobol_engine,
        a_context_entered_in_a_branch,
    ],
)
def test_an_object_changes_only_in_the_lanes_that_change_it(mode, program):
    check(mode, program)


@in_modes("dims", "compiled")
def test_a_queue_that_a_branch_leaves_alone_is_no_obstacle(mode):
    trainer = SimpleNamespace(batches=queue.Queue(), scale=3)

    def program(x, k):
        return x * trainer.scale if k > 1 else x

    check(mode, program)


def grad_off_in_a_branch(x, k):
    if k > 1:
        torch.set_grad_enabled(False)
    y = x * 3
    torch.set_grad_enabled(True)
    return y + x


def grad_off_in_a_loop(x, k):
    for step in range(k):
        if step == 1:
            torch.set_grad_enabled(False)
    y = x * 3
    torch.set_grad_enabled(True)
    return y + x


def grad_off_around_a_branch(x, k):
    y = x * 3
    torch.set_grad_enabled(False)
    z = x * 2 if k > 1 else x * 5
    torch.set_grad_enabled(True)
    return y + z


def dtype_set_in_a_branch(x, k):
    if k > 1:
        torch.set_default_dtype(torch.float64)
    width = torch.ones(()).element_size()
    torch.set_default_dtype(torch.float32)
    return x * width


def autocast_set_in_a_branch(x, k):
    if k > 1:
        torch.set_autocast_enabled("cpu", True)
    width = (torch.ones(2, 2) @ torch.ones(2, 2)).element_size()
    torch.set_autocast_enabled("cpu", False)
    return x * width


@pytest.mark.cpu
@under_vmap
@pytest.mark.parametrize(
    "program",
    [
        grad_off_in_a_branch,
        grad_off_in_a_loop,
        grad_off_around_a_branch,
        dtype_set_in_a_branch,
        autocast_set_in_a_branch,
    ],
)
def test_a_switch_of_torch_acts_only_in_the_lanes_that_throw_it(mode, program):
    check(mode, program)


def test_a_switch_left_changed_on_bare_dims_raises_and_is_put_back():
    with pytest.raises(RuntimeError, match=r"test_shared_state.py:\d+ .* leaves grad mode"):
        check(on_dims, grad_off_in_a_branch)
    assert torch.is_grad_enabled()


def entry_set_by_cond(x, k):
    settings = {"scale": 1}

    def many():
        settings["scale"] = 5
        return x

    return lw.cond(k > 1, many, lambda: x * settings["scale"]) * settings["scale"]


def operand_changed_by_switch(x, k):
    def grow(box):
        box.value = 5

    box = Box()
    lw.switch(k % 2, [grow, lambda box: None], (box,))
    return x * box.value


def iterator_advanced_by_cond(x, k):
    scales = iter([2, 3])
    y = lw.cond(k > 1, lambda: x * next(scales), lambda: x)
    return y * next(scales)


def steps_counted_beside_a_loop(x, k):
    steps = 0

    def body(n):
        nonlocal steps
        steps += 1
        return (n - 1,)

    lw.while_loop(lambda n: n > 0, body, (k,))
    return x * steps


def steps_counted_beside_a_scan(x, k):
    seen = []

    def step(total, y):
        seen.append(None)
        return total + y * len(seen), total

    return lw.scan(step, x, torch.ones(20) * k)[0]


FUNCTIONAL = [
    entry_set_by_cond,
    operand_changed_by_switch,
    iterator_advanced_by_cond,
    steps_counted_beside_a_loop,
]


@under_vmap
@pytest.mark.parametrize("program", [*FUNCTIONAL, steps_counted_beside_a_scan])
def test_control_flow_as_functions_changes_objects_lane_by_lane(mode, program):
    check(mode, program)


@pytest.mark.parametrize("program", FUNCTIONAL)
def test_control_flow_as_functions_refuses_to_change_objects_on_bare_dims(program):
    i = lw.Dim("i")
    with pytest.raises(RuntimeError, match="which all lanes share"):
        program(torch.ones(3)[i], torch.tensor([0, 3, 1])[i])


def halved_in_place(y):
    for _ in range(9):
        y *= 0.5
        yield y


def a_generator_that_writes(x, k):
    for y in halved_in_place(k * 4.0):
        if y < 1:
            break
    return x * y


def a_map_that_calls(x, k):
    box = Box()

    def counted(step):
        box.value += 1
        return step

    for step in map(counted, range(5)):
        if step >= k:
            break
    return x * box.value


def an_iterator_in_a_wrapper(x, k):
    scales = iter([2, 3, 4, 5, 6])
    for step, _ in zip(range(4), enumerate(scales), strict=False):
        if step >= k:
            break
    return x * next(scales)


def an_iterator_from_a_call(x, k):
    scales = iter([2, 3, 4, 5, 6])
    for scale in iter(scales):
        if scale > k + 1:
            break
    return x * next(scales)


ADVANCING = [
    a_generator_that_writes,
    a_map_that_calls,
    an_iterator_in_a_wrapper,
    an_iterator_from_a_call,
]


@under_vmap
@pytest.mark.parametrize("program", ADVANCING)
def test_an_iterator_stops_for_the_lanes_that_leave_its_loop(mode, program):
    check(mode, program)


@pytest.mark.parametrize("program", ADVANCING)
def test_an_iterator_cannot_stop_for_some_lanes_of_bare_dims(program):
    with pytest.raises(RuntimeError, match=r"test_shared_state.py:\d+ .* loop over a list"):
        check(on_dims, program)


@in_modes("dims", "compiled")
@pytest.mark.parametrize(
    "items",
    [
        lambda: [2, 3, 4, 5],
        lambda: {2: 0, 3: 0, 4: 0, 5: 0}.keys(),
        lambda: reversed([5, 4, 3, 2]),
        lambda: torch.nn.Sequential(*(torch.nn.Tanh() for _ in range(4))).children(),
    ],
)
def test_lanes_leave_a_loop_over_plain_items_by_themselves(mode, items):
    def program(x, k):
        for step, (_, scale) in enumerate(zip(items(), (1, 2, 3, 4), strict=True)):
            if step >= k:
                break
            x = x * scale
        return x

    check(mode, program)


def keys_in_either_order(x, k):
    parts = {"a": x, "b": x * 2} if k > 1 else {"b": x * 2, "a": x}
    return torch.stack(list(parts.values()))


def keys_in_either_order_from_cond(x, k):
    parts = lw.cond(k > 1, lambda: {"a": x, "b": x * 2}, lambda: {"b": x * 2, "a": x})
    return torch.stack(list(parts.values()))


@pytest.mark.parametrize("program", [keys_in_either_order, keys_in_either_order_from_cond])
def test_each_lane_keeps_the_order_of_its_keys(program):
    for mode in MODES.values():
        check(mode, program)
    with pytest.raises(RuntimeError, match=r"\['a', 'b'\] in some lanes but .*\['b', 'a'\]"):
        check(on_dims, program)


def test_a_context_manager_swallows_an_exception_only_in_its_lanes():
    def program(x, k):
        with contextlib.suppress(ValueError):
            if k > 1:
                raise ValueError("too many")
            x = x * 2
        return x

    for mode in MODES.values():
        check(mode, program)
    with pytest.raises(ValueError, match="too many"):
        check(on_dims, program)


@pytest.mark.parametrize("chunk_size", [None, 1])
def test_a_number_that_differs_by_lane_cannot_be_unmapped(chunk_size):
    count = lw.vmap(lambda x: (x, {"n": int(x)}), out_dims=(0, None), chunk_size=chunk_size)
    assert count(torch.tensor([2, 2]))[1] == {"n": 2}
    with pytest.raises(ValueError, match=r"out_dims is None for result\[1\]"):
        count(torch.tensor([1, 2]))

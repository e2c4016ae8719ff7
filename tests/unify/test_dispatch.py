import itertools
import sys
from dataclasses import dataclass

import pytest
import torch

from lanewise.unify import Dispatcher, Var, VarDispatcher, edge, match, ordering, supercedes

x, y = Var("x"), Var("y")


def naming(*signatures):
    """A dispatcher that returns the signature it chose."""
    dispatcher = Dispatcher("naming")
    for signature in signatures:
        dispatcher.add(signature, lambda *args, signature=signature: signature)
    return dispatcher


def test_register_call_and_replace():
    d = Dispatcher("d")
    assert d.register(1, x)(lambda a, b, scale=1: b * scale) is d
    assert d(1, 5, scale=2) == 10
    d.add([1, x], max)
    assert (d.name, d.funcs, d.ordering) == ("d", {(1, x): max}, [(1, x)])
    assert d.resolve((1, [2])) == (max, {x: (2,)})
    for args in [(2, 5), (1,), (1, 2, 3)]:
        with pytest.raises(NotImplementedError, match=r"no signature of d.*\(1, ~x\)"):
            d(*args)


def test_unequal_atoms_dispatch():
    d = naming((1,), (2,), (x,))
    assert [d(1), d(2), d(5)] == [(1,), (2,), (x,)]


@pytest.mark.parametrize(
    ("winner", "loser", "args"),
    [((x, x), (x, y), (1, 1)), (("a", y), (x, "b"), ("a", "b")), ((y,), (x,), (1,))],
)
def test_the_winner_does_not_depend_on_the_order_of_registration(winner, loser, args):
    assert naming(winner, loser)(*args) == naming(loser, winner)(*args) == winner


def test_containers_objects_and_tensors_in_signatures():
    @dataclass
    class Box:
        content: object

    ones = torch.ones(2)
    signatures = [({"a": x, "b": 1},), ({1, 2},), (Box([x]),), (slice(x, 3),), (ones,), (7,), (x,)]
    d = naming(*signatures)
    args = [{"b": 1, "a": 0}, {2, 1}, Box([0]), slice(1, 3), ones.clone(), torch.tensor(7), -ones]
    assert all(d(arg) is signature for arg, signature in zip(args, signatures, strict=True))
    assert d(Box(Var("unknown"))) is signatures[2]


def test_an_iterator_argument_is_not_used_up():
    d = Dispatcher("d").register((1, x))(lambda pair: None).register(x)(list)
    assert d(iter([1, 2])) == [1, 2]


def test_an_argument_may_refer_to_itself():
    @dataclass
    class Tree:
        children: list

    root = Tree([])
    root.children.append(root)
    assert naming((1,), (x,))(root) == (x,)


def test_var_dispatcher_passes_frozen_values_by_name():
    d = VarDispatcher("d").register("pair", [x, y])(lambda y, x: (x, y))
    assert d("pair", [[1], {"k": [2]}], dropped=0) == ((1,), frozenset({("k", (2,))}))


def test_match_collects_functions_by_name():
    namespace = {}

    @match(0, namespace=namespace, Dispatcher=VarDispatcher)
    def factorial():
        return 1

    @match(x, namespace=namespace)
    def factorial(x):  # noqa: F811
        return x * factorial(x - 1)

    assert factorial(5) == 120 and namespace == {"factorial": factorial}


def test_specificity():
    assert supercedes(1, x) and supercedes(x, y) and supercedes(1, 1)
    assert not supercedes(x, 1) and not supercedes(1, 2)
    assert supercedes((x, x), (x, y)) and not supercedes((x, y), (x, x))
    assert supercedes(((x,), y), (x, y))
    assert edge((1, x), (x, y)) and not edge((x, y), (1, x))
    assert edge(x, y, tie_breaker={x: 2, y: 1}.get) and not edge(x, y)
    for shuffled in itertools.permutations([(1, 2), (1, y), (x, y)]):
        assert ordering(shuffled) == [(1, 2), (1, y), (x, y)]


def test_deep_signatures():
    def nested(leaf):
        for _ in range(10_000):
            leaf = [leaf]
        return leaf

    d = VarDispatcher("d").register(nested(x))(lambda x: 0).register(nested(x))(lambda x: x)
    assert d(nested(3)) == 3 and len(d.ordering) == 1


@pytest.mark.parametrize("shape", [lambda n: (n, x), lambda n: (x, ("op", {"k": n}))])
def test_the_work_of_a_call_does_not_grow_with_the_patterns(shape):
    def calls_made(count):
        d, events = naming(*map(shape, range(count))), []
        args = [0 if part is x else part for part in shape(count - 1)]
        sys.setprofile(lambda *event: events.append(None))
        try:
            d(*args)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls_made(1000) <= 1.5 * calls_made(10)


def test_bad_registrations_change_nothing():
    d, cyclic = Dispatcher("d"), []
    cyclic.append(cyclic)
    with pytest.raises(TypeError, match=r"write \(1,\)"):
        d.add(1, print)
    with pytest.raises(TypeError, match="needs a function"):
        d.add((1,), 2)
    with pytest.raises(ValueError, match="contains itself"):
        d.add((cyclic,), print)
    assert d.funcs == {}

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from lanewise.unify import Dispatcher, Var, edge, ordering, reify, supercedes, unify

VARIABLES = [Var(name) for name in "xyz"]
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)


def terms_over(leaves):
    return st.recursive(
        st.sampled_from(leaves),
        lambda inner: (
            st.tuples(inner) | st.tuples(inner, inner) | st.fixed_dictionaries({"k": inner})
        ),
        max_leaves=5,
    )


terms = terms_over([0, 1, *VARIABLES])
ground_terms = terms_over([0, 1])


@st.composite
def solvable_problems(draw):
    """Two terms and a solution: each hides different parts of one ground term behind variables."""
    solution = {variable: draw(ground_terms) for variable in VARIABLES}
    ground = reify(draw(st.tuples(terms, terms, terms)), solution)

    def hide(term):
        names = [variable for variable, value in solution.items() if value == term]
        if names and draw(st.booleans()):
            return draw(st.sampled_from(names))
        if isinstance(term, dict):
            return {"k": hide(term["k"])}
        return tuple(map(hide, term)) if isinstance(term, tuple) else term

    return hide(ground), hide(ground), solution


@seeded
@given(solvable_problems())
def test_the_unifier_makes_both_sides_equal_and_every_solution_is_an_instance_of_it(problem):
    u, v, solution = problem
    unifier = unify(u, v)
    assert reify(u, unifier) == reify(v, unifier)
    for variable in VARIABLES:
        assert reify(reify(variable, unifier), solution) == solution[variable]


@seeded
@given(terms, terms)
def test_unify_succeeds_rightly_or_there_is_no_solution(u, v):
    unifier = unify(u, v)
    assert (unifier is False) == (unify(v, u) is False)
    if unifier is not False:
        assert reify(u, unifier) == reify(v, unifier)
        return
    for values in itertools.product([0, 1, (0,)], repeat=3):
        attempt = dict(zip(VARIABLES, values, strict=True))
        assert reify(u, attempt) != reify(v, attempt)


@seeded
@given(solvable_problems(), st.lists(st.tuples(terms, terms, terms), max_size=4))
def test_dispatch_picks_the_first_match_of_an_ordering_that_respects_every_edge(problem, others):
    u, v, solution = problem
    signatures = [each for each in (u, v) if isinstance(each, tuple)] + others + [(*VARIABLES,)]
    args = reify(u, solution)
    order = ordering(signatures)
    assert not any(edge(later, earlier) for earlier, later in itertools.combinations(order, 2))

    dispatcher = Dispatcher("d")
    for signature in signatures:
        dispatcher.add(signature, lambda *args, signature=signature: signature)
    assert dispatcher(*args) == next(each for each in order if supercedes(args, each))

"""Binding, ordering and computing with dims."""

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import lanewise as lw
from lanewise import DimensionBindError, dimlists, dims
from tests.oracle import assert_same


@pytest.fixture
def names():
    made = {"A": (2, 3), "B": (3, 4), "X": (2, 3, 4), "v": (6,), "S": (3, 3)}
    space = {name: torch.randn(shape) for name, shape in made.items()}
    space.update(
        zip("ijk", map(lw.Dim, "ijk"), strict=True), L=dimlists(1), ids=torch.tensor([2, -3])
    )
    return {
        **space,
        "torch": torch,
        "F": F,
        "lw": lw,
        "two": lw.Dim("two", 2),
        "four": lw.Dim("four", 4),
    }


EQUAL = {
    "A[i].order(i)": "A",
    "A[:, j].order(j)": "A.T",
    "A[i][j].order(j, i)": "A.T",
    "X[i, 1, None, 1:3].order(i)": "X[:, 1, None, 1:3]",
    "X[i, [2, 0]].order(i)": "X[:, [2, 0]]",
    "A[i, torch.tensor([True, False, True])].order(i)": "A[:, ::2]",
    "X[L, i].order(i, L)": "X.permute(2, 0, 1)",
    "X[L].order(L)": "X",
    "X[i][L].order(L, i)": "X.permute(1, 2, 0)",
    "X[i][..., 0].order(i)": "X[..., 0]",
    "X[i][..., j].order(j, i)": "X.permute(2, 0, 1)",
    "v[(two, j),].order(j, two)": "v.view(2, 3).T",
    "v[[j, two],].order(j, two)": "v.view(3, 2)",
    "S[i, i].order(i)": "S.diagonal()",
    "S[i][i].order(i)": "S.diagonal()",
    "v[two + 1].order(two)": "v[1:3]",
    "B[ids[i], j].order(i, j)": "B[ids]",
    "A[i, ids[i]].order(i)": "A[[0, 1], ids]",
    "A[i, j].order((j, i))": "A.T.flatten()",
    "X[i].order(1, i)": "X.permute(2, 0, 1)",
    "A[i, j].order(j).order(i)": "A",
    "A[i, j].index(i, 1).order(j)": "A[1]",
    "A[i, j].index([i, j], [1, 2])": "A[1, 2]",
    "A[i, j].index(j, slice(1, 3)).order(i)": "A[:, 1:]",
    "A[i, j].index(j, k).order(i, k)": "A",
    "A[i, j].index([i, j], k).order(k)": "A.flatten()",
    "v[i].index(i, (two, j)).order(two, j)": "v.view(2, 3)",
    "lw.index(A, 0, i).order(i)": "A",
    "A[i].expand(four).order(four, i)": "A.expand(4, 2, 3)",
    "A.expand(four).order(four)": "A.expand(4, 2, 3)",
    "A[i].expand(5, 3).order(i)": "A[:, None].expand(2, 5, 3)",
    "lw.stack([A[i], A[0]], k).order(k, i)": "torch.stack([A, A[0].expand(2, 3)])",
    "lw.cat([A[i, j], A[i, j]], j, k).order(i, k)": "torch.cat([A, A], 1)",
    "lw.cat([v[:2], v[3:]], 0, k).order(k)": "v[[0, 1, 3, 4, 5]]",
    "lw.split(v[:5], [i, j])[1].order(j)": "v[3:5]",
    "v[i].split([two, j], i)[1].order(j)": "v[2:]",
    "lw.softmax(A[i, j], j).order(i, j)": "A.softmax(1)",
    "torch.softmax(A[i, j], j).order(i, j)": "A.softmax(1)",
    "F.softmax(A[i, j], dim=j).order(i, j)": "A.softmax(1)",
    "A[i, j].log_softmax(j).order(i, j)": "A.log_softmax(1)",
    "torch.sum(A[i, j], j).order(i)": "A.sum(1)",
    "torch.sum(input=A[i, j], dim=j).order(i)": "A.sum(1)",
    "X[i].sum((i, 0))": "X.sum((0, 1))",
    "X[L].sum(L)": "X.sum()",
    "A[i].sum().order(i)": "A.sum(1)",
    "A[i, j].sum(0).order(i, j)": "A",
    "A[i, j].topk(1, j).values.order(i).dims[0].size": "1",
    "A[i, j].flip(j).order(i, j)": "A.flip(1)",
    "A[i, j].kthvalue(1, j).values.order(i)": "A.amin(1)",
    "F.normalize(A[i, j], dim=j).order(i, j)": "F.normalize(A)",
    "torch.linalg.vector_norm(A[i, j], dim=j).order(i)": "A.norm(dim=1)",
    "(A[i, k] * B[k, j]).sum(k).order(i, j)": "A @ B",
    "(A[i, k] * S[k, j] * B[j, four] / 2).sum((k, j)).order(i, four)": "A @ S @ B / 2",
    "list(A[i])[1].order(i)": "A[:, 1]",
    "A[i].split(2)[1].order(i)": "A[:, 2:]",
    "A[i].sort().values.order(i)": "A.sort().values",
    "torch.stack([A[i], A[i]]).order(i)": "torch.stack([A, A], 1)",
    "(lambda x: x.order(i, *set(x.dims) - {i}))(A[i, j].chunk(3, j)[2])": "A[:, 2:]",
    "(A[i].shape, A[i].size())": "(A[0].shape, A[0].shape)",
    "(A[i].ndim, A[i].numel(), len(A[i]))": "(1, 3, 3)",
    "lw.vmap(lambda r: (r[i] @ torch.ones(4)).order(i))(X)": "X.sum(2)",
    "lw.cond(v[i] > 0, lambda: v[i].sqrt(), lambda: -v[i]).order(i)": "v.sqrt().where(v > 0, -v)",
    "torch.func.grad(lambda a: (a[i, k] * B[k, j]).sum((i, j, k)))(A)": "B.sum(1).expand(2, 3)",
}


@pytest.mark.parametrize(("ours", "plain"), EQUAL.items())
def test_equals_plain_torch(ours, plain, names):
    got, want = eval(ours, names), eval(plain, names)
    if torch.is_tensor(want):
        assert_same(got, want)
    else:
        assert got == want


REFUSED = {
    "(A[i], B[i])": (DimensionBindError, "dim i has size 2 .* 3"),
    "torch.ones(1)[i] + v[i]": (DimensionBindError, "dim i has size 1 .* 6"),
    "A[i, i]": (DimensionBindError, "dim i has size 2 .* 3"),
    "A[i, j][0]": (IndexError, "too many"),
    "A[i][j, k]": (ValueError, r"\(j, k\) needs 2 .* sizes \(3,\)"),
    "A[i, j].index(k, 0)": (ValueError, "dim k; .* i=2, j=3"),
    "A[i].sum(7)": (IndexError, "out of range"),
    "A[i].sum(j)": (ValueError, "dim j"),
    "A[i].sum(i, keepdim=True)": (ValueError, "keepdim"),
    "X[L, ...]": (DimensionBindError, "one ..."),
    "v[(i, j),]": (DimensionBindError, "size 6"),
    "v[(four, j),]": (DimensionBindError, "four=4"),
    "v[two + 5]": (IndexError, "out of"),
    "A[i].order(i, i)": (ValueError, "more than once"),
    "A[i, j].index([i, j], [1])": (TypeError, "2 dims"),
    "A[i].expand(i)": (DimensionBindError, "dim i"),
    "A[i].expand(k)": (ValueError, "dim k"),
    "lw.stack([], k)": (ValueError, "at least one"),
    "lw.stack([A[i]], k, j)": (TypeError, "dim j"),
    "lw.split(v, [two, lw.Dim('three', 3)])": (TypeError, "add up"),
    "lw.split(v, [two, 4])": (TypeError, "all ints or all Dims"),
    "v[i].split(2, i)": (TypeError, "dim i"),
    "bool(v[i])": (RuntimeError, r"dims \(i,\)"),
    "v[i].item()": (RuntimeError, r"dims \(i,\)"),
    "A.__setitem__(i, B[j, :3])": (DimensionBindError, "dim j of size 3"),
}


@pytest.mark.parametrize("line", REFUSED)
def test_errors_name_the_dim_and_the_sizes(line, names):
    with pytest.raises(REFUSED[line][0], match=REFUSED[line][1]):
        eval(line, names)


WRITES = {
    "B[j, i] = X[0, j, i] * 2": "B[:] = X[0] * 2",
    "B[:2, :3][i, j] = A[i, j]": "B[:2, :3] = A",
    "A.T[j, i] = A[i, j] * 2": "A *= 2",
    "A[i, j] = 1.5": "A[:] = 1.5",
    "A[i, j] = S[0, j]": "A[:] = S[0]",
    "S[i, i] = 0": "S.fill_diagonal_(0)",
    "v[(i, j),] = A[i, j]": "v[:] = A.flatten()",
    "B[ids[i], j] = X[i, 0, j]": "B[ids] = X[:, 0]",
    "A[i, j] += S[0, j]": "A += S[0]",
    "v[two * 0] += 1": "v[0] += 1",
    "A[i, j].cumsum_(j)": "A.cumsum_(1)",
}


@pytest.mark.parametrize(("ours", "plain"), WRITES.items())
def test_assignment(ours, plain, names):
    copies = {name: names[name].clone() for name in "ABXvS"}
    exec(plain, {**names, **copies})
    exec(ours, names)
    assert_same({name: names[name] for name in copies}, copies)


REMOVING = """sum mean nansum nanmean amax amin all any count_nonzero logsumexp std var prod aminmax
    max min argmax argmin median nanmedian mode unbind"""
KEEPING = "sort argsort cummax cummin cumsum cumprod logcumsumexp softmax"


@pytest.mark.parametrize("name", f"{REMOVING} {KEEPING}".split())
def test_methods_take_a_dim(name):
    i, j = dims()
    table = torch.randn(2, 3)
    got, want = getattr(table[i, j], name)(dim=j), getattr(table, name)(dim=1)
    assert type(got) is (lw.Tensor if torch.is_tensor(want) else type(want))
    for ours, theirs in zip(*([x] if torch.is_tensor(x) else x for x in (got, want)), strict=True):
        assert_same(ours.order(i, j) if name in KEEPING.split() else ours.order(i), theirs)


def test_random_ops_and_modules_act_on_each_index():
    i = dims()
    layer, x = torch.nn.Linear(3, 2), torch.randn(50, 3)
    assert_same(layer(x[i]).order(i), layer(x))
    assert torch.rand_like(x[i]).order(i).unique().numel() == 150


@pytest.mark.cpu
def test_attention_never_builds_its_products():
    q, k, v = torch.randn(3, 2, 2, 64, 32)
    batch, head, query, key, feature = dims()
    with profile(profile_memory=True) as trace:
        scores = (q[batch, head, query, feature] * k[batch, head, key, feature]).sum(feature)
        mixed = (scores.softmax(key) * v[batch, head, key, feature]).sum(key)
    assert max(event.cpu_memory_usage for event in trace.events()) < 4 * q.numel() * 8
    want = F.scaled_dot_product_attention(q, k, v, scale=1)
    assert_same(mixed.order(batch, head, query, feature), want, atol=1e-4, rtol=1e-4)


def test_a_deferred_product_sees_its_operands_and_the_grad_mode_as_they_were():
    i, j, k = dims()
    a, b = torch.randn(2, 3), torch.randn(3, 4, requires_grad=True)
    want, product = a @ b, a[i, k] * b[k, j]
    a += 1
    with torch.no_grad():
        untracked = a[i, k] * b[k, j]
    assert_same(product.sum(k).order(i, j), want)
    assert product.sum(k).requires_grad and not untracked.sum(k).requires_grad


def test_the_order_of_a_long_product_does_not_move_a_nan():
    i, j, k, m = dims()
    a, b, c = torch.randn(3, 4, 4)
    a[0, 0], c[1, 2] = torch.inf, 0
    want = (a[:, :, None, None] * b[:, :, None] * c).sum((1, 2))
    assert want.isnan().any()
    assert_same((a[i, j] * b[j, k] * c[k, m]).sum((j, k)).order(i, m), want)


def test_an_index_scatters_but_in_a_structured_function_each_lane_has_its_own_tensor():
    def one_hot(label):
        row = torch.zeros(3)
        row[label] = 1
        return row

    i = dims()
    labels = torch.tensor([2, 0])
    assert one_hot(labels[i]).tolist() == [1, 0, 1]
    for fn in (lw.structured(one_hot), lw.compile(one_hot)):
        assert fn(labels[i]).order(i).tolist() == [[0, 0, 1], [1, 0, 0]]


@pytest.mark.parametrize("op", [torch.linalg.vecdot, torch.cosine_similarity, torch.trapezoid])
@pytest.mark.parametrize("shapes", [((3, 3), (3,)), ((3,), (3, 3)), ((3, 2, 4), (3, 4))])
def test_operands_of_two_ranks_line_up_along_a_dim(op, shapes):
    (a, b), k = map(torch.randn, shapes), dims(1)
    rank = max(a.ndim, b.ndim)
    padded = [x[(slice(None), *[None] * (rank - x.ndim))] for x in (a, b)]
    assert_same(op(a[k], b[k], dim=k), op(*padded, dim=0))


@pytest.mark.parametrize("op", [torch.any, torch.all])
@pytest.mark.parametrize("shape", [(4,), (4, 3)])
def test_any_and_all_over_no_axes_reduce_nothing(op, shape):
    x, i = torch.rand(shape) > 0.5, dims(1)
    assert_same(op(x[i], dim=()).order(i), x)


def test_a_format_spec_asks_for_a_single_value():
    with pytest.raises(RuntimeError, match="no single Python value"):
        format(torch.ones(2)[dims(1)], ".2f")

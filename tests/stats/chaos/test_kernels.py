"""The features, the moments and their null law, against definitions written out in float64."""

from itertools import permutations

import numpy as np
import pytest
from scipy import special, stats

from benchmarks.planted import mirror
from sgnstats.stats.chaos.disjoint import submatrices
from sgnstats.stats.chaos.features import rank_features
from sgnstats.stats.chaos.labels import as_labels
from sgnstats.stats.chaos.moments import Shape, breakdown, moments
from sgnstats.stats.chaos.null import null_law


def by_definition(psi, symmetric):
    terms = [], [], []
    for w in psi:
        rows, columns = (list(permutations(range(side), 2)) for side in w.shape)

        def counts(*vertices):
            return not symmetric or len(set(vertices)) == len(vertices)

        terms[0].extend(
            w[i, j] * w[i, k] for i in range(len(w)) for j, k in columns if counts(i, j, k)
        )
        terms[1].extend(
            w[i, j] * w[k, j] for j in range(len(w.T)) for i, k in rows if counts(i, j, k)
        )
        terms[2].extend(
            w[i, j] * w[i, b] * w[a, j] * w[a, b]
            for i, a in rows
            for j, b in columns
            if counts(i, a, j, b)
        )
    return [np.mean(part) for part in terms]


@pytest.mark.parametrize(
    ("size", "symmetric"),
    [((1, 5, 8), False), ((2, 7, 4), False), ((3, 2, 2), False), ((2, 6, 6), True)],
)
def test_moments_are_means_over_all_submatrices(rng, size, symmetric):
    psi = rng.normal(size=size)
    if symmetric:
        psi = mirror(psi) * (1 - np.eye(size[1]))
    shape = Shape(*size, symmetric)
    expected = by_definition(psi, symmetric)
    parts = breakdown(psi, shape)
    assert moments(psi, shape) == pytest.approx(expected)
    assert parts.moments == pytest.approx(expected)
    assert parts.cycles_by_column.mean() == pytest.approx(expected[2])


def test_a_rows_cycles_are_those_lost_by_deleting_it(rng):
    psi = rng.normal(size=(1, 6, 9))
    whole = breakdown(psi, Shape(1, 6, 9, False))
    without = by_definition(psi[:, 1:], False)[2]
    assert 6 * whole.moments[2] - 4 * without == pytest.approx(2 * whole.cycles_by_row[0, 0])


def test_float32_products_agree_with_float64_at_a_real_size(rng):
    psi = rank_features(rng.normal(size=(1, 700, 900)), False, None).observed()[0]
    shape = Shape(1, 700, 900, False)
    error = breakdown(psi, shape).moments - moments(psi.astype(float), shape)
    assert (abs(error) * np.sqrt(shape.n_products) < 0.01).all()  # in standard errors


def test_without_ties_the_features_are_legendres(rng):
    w = rng.standard_cauchy((1, 50, 60))
    ranks = (stats.rankdata(w).reshape(w.shape) - 0.5) / w.size
    expected = [(2 * d + 1) ** 0.5 * special.eval_legendre(d, 2 * ranks - 1) for d in (1, 2, 3)]
    np.testing.assert_allclose(rank_features(w, False, None).observed(), expected, atol=1e-4)


@pytest.mark.parametrize(("n_values", "n_features"), [(2, 1), (3, 2), (4, 3), (50, 3)])
def test_with_ties_the_features_are_orthonormal(rng, n_values, n_features):
    w = rng.integers(n_values, size=(1, 200, 200)) * (rng.random((200, 200)) < 0.01)
    psi = rank_features(w.astype(float), False, None).observed().reshape(n_features, -1)
    basis = np.vstack([np.ones(w.size), psi])
    np.testing.assert_allclose(basis @ basis.T / w.size, np.eye(n_features + 1), atol=1e-5)
    assert (np.ptp(psi[:, w.ravel() == 0], axis=1) == 0).all()


@pytest.mark.parametrize("is_linked", [False, True])
def test_shuffles_keep_each_entry_in_its_cell(rng, is_linked):
    labels = rng.integers(3, size=20)
    w = mirror(rng.normal(size=(2, 20, 20)) + 3 * is_linked * rng.normal(size=(20, 20)))
    given = as_labels(labels, w.shape, True)
    features = rank_features(w, True, given)
    assert (features.linked is not None) == is_linked
    before = features.observed()[0]
    after = features.shuffled(2, rng)[0, 1]
    assert np.array_equal(after, after.mT)
    assert np.mean(after == before) < 0.2
    for cell in np.unique(cells := given.cells(True)):
        assert sorted(after[:, cells == cell].ravel()) == sorted(before[:, cells == cell].ravel())


@pytest.mark.parametrize("kind", ["rectangle", "replicas", "symmetric", "sparse"])
def test_the_null_laws_formulas_are_those_of_the_shuffles(rng, kind):
    w = rng.normal(size={"rectangle": (1, 12, 60), "replicas": (6, 10, 12)}.get(kind, (1, 30, 30)))
    if kind == "symmetric":
        w = mirror(w)
    if kind == "sparse":
        w = 1.0 * (w > 1)
    shape = Shape(*w.shape, kind == "symmetric")
    features = rank_features(w, shape.symmetric, None)
    law = null_law(features, shape, rng)
    z = (moments(features.shuffled(6000, rng)[0], shape) - law.mean[0]) / law.variance[0] ** 0.5
    np.testing.assert_allclose(z.mean(0), 0, atol=0.05)
    np.testing.assert_allclose(z.std(0), 1, atol=0.05)
    np.testing.assert_allclose(stats.skew(z), law.skewness[0], atol=0.17)


@pytest.mark.parametrize("symmetric", [False, True])
def test_the_papers_samples_share_no_row_or_column(rng, symmetric):
    splits = submatrices(np.arange(49.0**2).reshape(1, 49, 49), 3, symmetric, 8, rng)
    assert len(np.unique(splits)) == np.size(splits)
    rows, columns = np.divmod(splits[-1], 49)
    counts = [len(np.unique(part)) for part in (rows, columns)]
    assert counts == [3 * len(rows)] * 2
    assert not (symmetric and np.isin(rows, columns).any())

"""`ti.svd`, `ti.sym_eig` and `ti.polar_decompose`, against torch and against finite differences."""

import pytest
import taichi as ti
import torch

import difflab as dl
from tests.helpers import assert_matches, close, leaf

Matrices = ti.types.ndarray(dtype=ti.types.matrix(), ndim=1)
Vectors = ti.types.ndarray(dtype=ti.types.vector(), ndim=1)
SIZES = pytest.mark.parametrize("size", [2, 3])
PRECISIONS = pytest.mark.parametrize("dtype", [torch.float32, torch.float64])


@dl.op(outputs={"left": "x", "diagonal": "x", "right": "x"})
def svd(x: Matrices, left: Matrices, diagonal: Matrices, right: Matrices):
    for i in x:
        left[i], diagonal[i], right[i] = ti.svd(x[i])


@dl.op(outputs={"rotation": "x", "stretch": "x"})
def polar(x: Matrices, rotation: Matrices, stretch: Matrices):
    for i in x:
        rotation[i], stretch[i] = ti.polar_decompose(x[i])


@dl.op(outputs={"values": lambda x: x.shape[:2], "vectors": "x"})
def sym_eig(x: Matrices, values: Vectors, vectors: Matrices):
    for i in x:
        values[i], vectors[i] = ti.sym_eig(x[i])


def hard_matrices(size, dtype):
    """Random ones at several scales, and some with equal or zero singular values."""
    random = torch.randn(4, 200, size, size, dtype=torch.float64)
    identity, turns = torch.eye(size, dtype=torch.float64), torch.linalg.qr(random[3]).Q
    special = [
        identity[None],
        0 * identity[None],
        turns,
        turns + 1e-5 * random[0],
        random[0, :, :1] * random[1, ..., :1],
    ]
    return torch.cat([random[0], 1e-15 * random[1], 1e15 * random[2], *special]).to(dtype)


def assert_close_by_matrix(found, expected, scale):
    errors = (found - expected).abs().flatten(1).amax(1)
    assert (errors <= 30 * torch.finfo(found.dtype).eps * scale).all()


@SIZES
@PRECISIONS
def test_the_singular_factors_are_orthogonal_and_make_the_matrix(size, dtype):
    x = hard_matrices(size, dtype)
    (left, diagonal, right), scale = svd(x), x.abs().amax((1, 2))
    assert_close_by_matrix(left @ diagonal @ right.mT, x, scale)
    assert_close_by_matrix(diagonal.abs(), torch.linalg.svdvals(x.double()).diag_embed().to(dtype), scale)
    for factor in (left, right):
        assert_close_by_matrix(factor @ factor.mT, torch.eye(size, dtype=dtype), 1)
        assert size == 2 or (factor.det() > 0).all()


@SIZES
@PRECISIONS
def test_eigenvectors_are_orthogonal_and_make_the_matrix(size, dtype):
    x = hard_matrices(size, dtype)
    x = x + x.mT
    (values, vectors), scale = sym_eig(x), x.abs().amax((1, 2))
    rising = torch.linalg.eigvalsh(x.double()).to(dtype)
    assert_close_by_matrix(values, rising if size == 3 else rising.flip(1), scale)
    assert_close_by_matrix(vectors @ values.diag_embed() @ vectors.mT, x, scale)
    assert_close_by_matrix(vectors @ vectors.mT, torch.eye(size, dtype=dtype), 1)


def polar_by_newton(x):
    """An iteration that torch can differentiate where singular values meet."""
    for _ in range(30):
        x = (x + x.inverse().mT) / 2
    return x


@SIZES
@pytest.mark.parametrize("strain", [0, 1e-12, 1e-6, 0.2])
def test_the_polar_rotation_has_its_gradient_at_rest_and_near_it(size, strain):
    x = leaf(torch.eye(size) + strain * torch.randn(19, size, size, dtype=torch.float64))
    assert_matches(lambda x: polar(x)[0], polar_by_newton, x, tolerance=1e-12)
    assert_matches(lambda x: polar(x)[1], lambda x: polar_by_newton(x).mT @ x, x, tolerance=1e-12)


@dl.op(outputs={"rotation": "x", "cubed": "x", "stretched": "x"})
def combine_singular_factors(x: Matrices, rotation: Matrices, cubed: Matrices, stretched: Matrices):
    for i in x:
        left, diagonal, right = ti.svd(x[i])
        rotation[i] = left @ right.transpose()
        cubed[i] = left @ diagonal**3 @ right.transpose()
        stretched[i] = left @ diagonal**2 @ left.transpose()


@SIZES
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 3e-3), (torch.float64, 1e-6)])
@pytest.mark.parametrize("strain", [0, 1e-12, 1e-7, 1e-4, 0.2])
def test_a_function_of_the_singular_values_has_its_gradient_at_rest_and_near_it(size, dtype, tolerance, strain):
    assert_matches(
        lambda x: torch.stack(combine_singular_factors(x.to(dtype))).double(),
        lambda x: torch.stack([polar_by_newton(x), x @ x.mT @ x, x @ x.mT]),
        leaf(torch.eye(size) + strain * torch.randn(19, size, size, dtype=torch.float64)),
        tolerance=tolerance,
    )


@dl.op(outputs={"y": "x"})
def exponential(x: Matrices, y: Matrices):
    for i in x:
        values, vectors = ti.sym_eig(x[i])
        for k in ti.static(range(values.n)):
            y[i] += ti.exp(values[k]) * vectors[:, k].outer_product(vectors[:, k])


@SIZES
@pytest.mark.parametrize("spread", [0, 1e-9, 1])
def test_a_function_of_the_eigenvalues_has_its_gradient_where_they_meet(size, spread):
    x = leaf(torch.eye(size) / 2 + spread * torch.randn(19, size, size, dtype=torch.float64))
    assert_matches(lambda x: exponential(x + x.mT), lambda x: (x + x.mT).matrix_exp(), x, tolerance=1e-6)


@SIZES
def test_each_factor_matches_finite_differences_where_the_values_differ(size):
    x = leaf(torch.randn(5, size, size))
    assert torch.autograd.gradcheck(svd, x, fast_mode=True)
    assert torch.autograd.gradcheck(lambda x: sym_eig(x + x.mT), x, fast_mode=True)


@SIZES
def test_stored_factors_at_rest_have_a_right_gradient_or_none(size):
    x = leaf(torch.eye(size).repeat(19, 1, 1))
    assert_matches(lambda x: svd(x)[0] @ svd(x)[2].mT, polar_by_newton, x, tolerance=1e-7)
    assert_matches(lambda x: svd(x)[1].det(), torch.det, x, tolerance=1e-7)
    (left, diagonal, right), (values, vectors) = svd(x), sym_eig(x)
    for combined in (left @ diagonal**3 @ right.mT, vectors @ values.exp().diag_embed() @ vectors.mT):
        with pytest.raises(ValueError, match=r"line \d+: `ti.(svd|sym_eig).* Combine them"):
            combined.sum().backward()


@SIZES
def test_a_nan_reaches_the_factors(size):
    x = torch.eye(size).repeat(2, 1, 1)
    x[0, 0, 1] = torch.nan
    diagonal = svd(x)[1]
    assert diagonal[0].isnan().any()
    close(diagonal[1], x[1], 1e-6)

"""Sizes that multiply past what a kernel counts are refused before they are allocated, and sizes of zero work."""

import pytest
import torch

import difflab as dl
from difflab.controllers import MLP, Periodic
from difflab.simulators import Water
from difflab.vision import ParticleRenderer, VolumeRenderer, WaterRenderer, morphology
from difflab.vision.morphology import extremes
from difflab.vision.render import coverage
from tests.helpers import close, leaf


def zeros(*shape):
    """In no memory."""
    return torch.zeros(()).expand(shape)


def run(sim, **keywords):
    return dl.rollout(sim, sim.initial_state(), 1, **keywords)


@pytest.mark.parametrize(
    ("cause", "call"),
    [
        ("batch x pixels", lambda: ParticleRenderer(8192)(zeros(32, 1, 2))),
        ("batch x shapes", lambda: ParticleRenderer(1)(zeros(2**15, 2**15, 2))),
        ("batch x shapes", lambda: ParticleRenderer(1, links=[[0, -1]] * 2**12)(zeros(2**18, 1, 2))),
        ("cameras x pixels", lambda: VolumeRenderer(8192, eye=[[0, 0, 3]] * 64)(zeros(1, 2, 2, 2))),
        ("cameras x pixels x 7", lambda: VolumeRenderer(8192, eye=[[0, 0, 3]] * 4)(zeros(1, 2, 2, 2))),
        ("batch x cameras", lambda: VolumeRenderer(1024)(zeros(2**11, 1, 1, 1))),
        ("batch x voxels", lambda: VolumeRenderer(2)(zeros(2, 1024, 1024, 1024))),
        ("batch x pixels", lambda: WaterRenderer(zeros(3, 64, 64))(zeros(2**19, 64, 64))),
        ("batch x pixels", lambda: WaterRenderer(zeros(3, 64, 64)).displacement(zeros(2**19, 64, 64))),
        ("borders", lambda: morphology.grey_erosion(zeros(2**16, 2**15, 1, 1), 1)),
        ("borders", lambda: morphology.grey_erosion(zeros(0, 1, 1, 1), 2**20)),
        ("cells in size", lambda: morphology.Morphology(morphology.grey_erosion, 2**16)),
        ("weights", lambda: Periodic(2**20, 10, 2**12)),
        ("weights", lambda: MLP(2**16, 2**16, ())),
        ("substeps", lambda: run(Water(2, substeps=2**30))),
    ],
)
def test_a_product_past_the_limit_is_refused(cause, call):
    with pytest.raises(ValueError, match=cause):
        call()


def test_counting_fragments_stops_at_the_limit():
    with pytest.raises(ValueError, match="pixels or more") as caught:
        ParticleRenderer(1024, radius=2.0)(torch.full((1, 2**12, 2), 0.5))  # 2^32 of them
    assert int(str(caught.value).split()[3].replace(",", "")) < 2 * coverage.MAX_FRAGMENTS


@pytest.mark.parametrize("most", [1, 30])
def test_a_structure_too_large_for_all_partial_sums_has_the_same_gradient(most, monkeypatch):
    def gradient():
        return torch.autograd.grad(morphology.grey_erosion(image, structure=structure).square().sum(), structure)[0]

    image, structure = leaf(torch.rand(1, 1, 20, 23)), leaf(torch.rand(3, 3))
    expected = gradient()
    monkeypatch.setattr(extremes, "_MOST_SUMS", most)
    close(gradient(), expected)


@pytest.mark.parametrize("batch", [0, 2])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: ParticleRenderer(3, background=0.5), (0, 2)),
        (lambda: ParticleRenderer(3, background=0.5, eye=(0, 0, 3)), (0, 3)),
        (lambda: VolumeRenderer(3, eye=torch.ones(0, 3)), (2, 2, 2)),
    ],
)
def test_nothing_to_draw(make, shape, batch):
    given = torch.zeros(batch, *shape, requires_grad=True)
    (image := make()(given)).sum().backward()
    assert len(image) == batch
    assert (image == 0.5).all()
    assert not given.grad.any()


def test_a_parameter_too_large_to_index_is_refused(monkeypatch):
    @dl.stage
    def look_up(now, next, p, i):
        next.u[i] = p.table[i]

    monkeypatch.setattr("difflab.runtime.layout.MAX_VALUES", 1000)
    sim = dl.Simulator(state={"u": torch.zeros(3)}, parameters={"table": torch.ones(1001)}, stages=[look_up.over(3)])
    with pytest.raises(ValueError, match="1,001 values of 'table'"):
        dl.rollout(sim, sim.initial_state(), 1)

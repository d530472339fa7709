import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import difflab as dl
from difflab.simulators import MPM, Billiards, Electric, MassSpring, RigidBodies, Water
from difflab.torch_ops import compiling
from difflab.vision import ParticleRenderer
from difflab.vision.render import coverage
from tests.contract import ImageContract
from tests.helpers import close

SIZE, LINKS = (20, 28), [[0, 1], [1, 2], [4, 0], [3, -1]]


def strip(distance, half, softness):
    inner, outer = (((side * half - distance) / softness + 0.5).clamp(0, 1) for side in (1, -1))
    return 2 * (inner**2 - outer**2) - 4 * ((inner - 0.5).relu() ** 2 - (outer - 0.5).relu() ** 2)


def pixels(like):
    """As complex numbers, from the image's middle with y up."""
    rows, columns = (torch.arange(side).to(like) - (side - 1) / 2 for side in SIZE)
    return columns - 1j * rows[:, None]


def capsule(a, b, radii, softness):
    t = ((pixels(softness) - a) / (b - a)).real.clamp(0, 1)
    return strip((pixels(softness) - a - t * (b - a)).abs(), radii[0] + t * (radii[1] - radii[0]), softness)


def painted(background, layers):
    for alpha, colour in layers:
        background = background + alpha * (colour[:, None, None] - background)
    return background


def shapes(dimension):
    draw = torch.Generator().manual_seed(1)
    sizes = {"colour": (6, 3), "link_colour": (4, 3), "opacity": (6,), "background": (3, *SIZE)}
    keywords = {name: 0.1 + 0.8 * torch.rand(shape, generator=draw) for name, shape in sizes.items()}
    sizes = {"radius": (6,), "link_radius": (4,), "link_anchors": (4, 2, dimension)}
    return keywords | {name: 0.01 + 0.1 * torch.rand(shape, generator=draw) for name, shape in sizes.items()}


class TestFlat(ImageContract):
    def make(self, **placement):
        box = 0.02 + 0.3 * torch.arange(12).cos().abs().view(6, 2)
        return ParticleRenderer(SIZE, links=LINKS, box=box, centre=(0.4, 0.6), width=1.1, **shapes(2), **placement)

    def inputs(self):
        return torch.rand(2, 6, 2, dtype=torch.float64), 3 * torch.randn(2, 6, dtype=torch.float64)

    def reference(self, module, p, x, angle):
        scale, centre, layers = SIZE[1] / p.width, torch.view_as_complex(p.centre), []
        places, turns = [*torch.view_as_complex(x), 0], [*(1j * angle).exp(), 1]
        for link, anchors, radius, colour in zip(LINKS, p.link_anchors, p.link_radius, p.link_colour, strict=True):
            ends = [places[i] + turns[i] * torch.complex(*at) - centre for i, at in zip(link, anchors, strict=True)]
            layers.append((capsule(scale * ends[0], scale * ends[1], [scale * radius] * 2, p.softness), colour))
        local = [(pixels(x) - scale * (places[i] - centre)) / turns[i] for i in range(6)]
        for i, (width, height) in enumerate(scale * p.box / 2):
            inside = strip(local[i].real, width, p.softness) * strip(local[i].imag, height, p.softness)
            layers.append((p.opacity[i] * inside, p.colour[i]))
        layers += [
            (p.opacity[i] * strip(local[i].abs(), scale * p.radius[i], p.softness), p.colour[i]) for i in range(6)
        ]
        return painted(p.background, layers)


class TestSolid(ImageContract):
    def make(self, **placement):
        return ParticleRenderer(SIZE, links=LINKS, eye=(1.4, 1.1, 2), up=(0.1, 1, 0), **shapes(3), **placement)

    def inputs(self):
        return [torch.rand(2, 6, 3, dtype=torch.float64)]

    def reference(self, module, p, x):
        back = (p.eye - p.centre) / (p.eye - p.centre).norm()
        up = p.up - (p.up @ back) * back
        up, focal = up / up.norm(), SIZE[1] / 2 / (p.field_of_view * math.pi / 360).tan()

        def seen(point):
            depth = (p.eye - point) @ back
            return focal / depth * torch.complex((point - p.eye) @ up.cross(back, 0), (point - p.eye) @ up), depth

        layers, points = [], [*x, 0]
        for link, anchors, radius, colour in zip(LINKS, p.link_anchors, p.link_radius, p.link_colour, strict=True):
            (a, near), (b, far) = (seen(points[i] + at) for i, at in zip(link, anchors, strict=True))
            radii = [focal * radius / near, focal * radius / far]
            layers.append(((near + far) / 2, capsule(a, b, radii, p.softness), colour))
        for i, (place, depth) in enumerate(map(seen, x)):
            disc = strip((pixels(x) - place).abs(), focal * p.radius[i] / depth, p.softness)
            layers.append((depth, p.opacity[i] * disc, p.colour[i]))
        return painted(p.background, [layer[1:] for layer in sorted(layers, key=lambda layer: -layer[0])])


@given(angle=st.floats(-4, 4), width=st.floats(0.001, 0.5), height=st.floats(0.05, 0.5))
def test_a_box_covers_its_area_however_it_turns(angle, width, height):
    image = ParticleRenderer(64, radius=0, box=(width, height), colour=[1])(
        torch.full((1, 1, 2), 0.5), torch.tensor([[angle]])
    )
    assert float(image.mean()) == pytest.approx(width * height, rel=0.02)


def test_a_discs_area_grows_by_its_circumference():
    radius = torch.nn.Parameter(torch.tensor(0.3))
    ParticleRenderer(128, radius=radius)(torch.full((1, 1, 2), 0.5)).mean().backward()
    assert float(radius.grad) == pytest.approx(2 * math.pi * 0.3, rel=0.005)


def test_the_nearer_ball_hides_the_other_and_one_behind_the_eye_is_not_seen():
    camera = ParticleRenderer(16, radius=0.2, colour=torch.eye(3), eye=(0.5, 0.5, 2))
    x = torch.tensor([[[0.5, 0.5, z] for z in depths] for depths in ((1, 0, 3), (0, 1, 2))])
    close(camera(x)[:, :, 8, 8], [[1, 0, 0], [0, 1, 0]])


def test_a_long_diagonal_costs_its_length():
    line = torch.tensor([[0, 0, 1000, 1000, 1, 1.0]])
    _, owner, _ = coverage.fragments(line, torch.zeros(1, dtype=torch.int32), torch.tensor([2.0]), (1000, 1000))
    assert 4000 < len(owner) < 10_000


def test_shapes_on_pixel_centres_or_far_away_have_true_gradients():
    camera = ParticleRenderer(8, radius=0.05, links=[[0, 1]])
    dl.gradcheck(ParticleRenderer(8, radius=0.05), torch.tensor([[[4.5 / 8, 4.5 / 8]]]))
    x = torch.tensor([[[0.5, 0.5], [0.5, 0.5], [1e11, -1e11]]], requires_grad=True)
    camera(x)[..., 4:].sum().backward()
    assert x.grad[0, 0, 0] > 0
    assert not x.grad[0, 2].any()


def test_every_built_in_scene_is_in_view():
    sims = [kind.from_scene(name) for kind in (MassSpring, RigidBodies, Electric, MPM) for name in kind.scenes()]
    for sim in (*sims, Billiards(balls=3, walls=(0, 0, 2, 1))):
        image = ParticleRenderer.of(sim, 96)(sim.initial_state())
        assert image.max() > 0.5
        assert image[..., 1:-1, 1:-1].count_nonzero() == image.count_nonzero()


@pytest.mark.parametrize(
    ("keywords", "x", "error", "message"),
    [
        ({}, torch.rand(1, 4, 3), ValueError, "3-D needs eye="),
        ({}, torch.rand(1, 4, 2).double(), TypeError, "float64"),
        ({}, torch.full((1, 4, 2), math.nan), dl.SimulationError, "'x' is NaN"),
        ({"radius": [0.1, 0.2]}, torch.rand(1, 4, 2), ValueError, "2 values, for 4"),
        ({"radius": -1}, None, ValueError, "at least 0"),
        ({"links": [[0, 4]]}, torch.rand(1, 4, 2), ValueError, "only 4 points"),
        ({"eye": (0.5, 3, 0.5)}, None, ValueError, "looks along up"),
        ({"background": (1, 1)}, None, ValueError, r"shape \(3,\)"),
        ({"size": 10**5}, None, ValueError, "at most"),
    ],
)
def test_bad_input_names_the_cure(keywords, x, error, message):
    with pytest.raises(error, match=message):
        ParticleRenderer(**keywords)(x)
    with pytest.raises(TypeError, match="needs a WaterRenderer"):
        ParticleRenderer.of(Water(8))


def test_a_checkpoint_that_repeats_inexactly_may_cover_other_pixels(monkeypatch):
    """As on a GPU, whose sums round differently each time."""
    monkeypatch.setattr(compiling, "INEXACT", ("cpu",))
    monkeypatch.setattr("difflab.vision.render.renderer.INEXACT", ("cpu",))
    camera, x = ParticleRenderer(32, radius=0.1, dtype=torch.float64), torch.rand(1, 40, 2, dtype=torch.float64)
    weights, shifts = torch.randn(1, 3, 32, 32, dtype=torch.float64), iter([0.0, 0.01, 0.01])

    def loss(x):
        return (camera(x + next(shifts)) * weights).sum()

    (found,) = torch.autograd.grad(torch.utils.checkpoint.checkpoint(loss, x.requires_grad_(), use_reentrant=False), x)
    close(found, *torch.autograd.grad(loss(x), x))

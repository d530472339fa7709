"""The benchmark's programs, which follow the DiffTaichi paper's, against torch and finite differences."""

import torch

import difflab as dl
from benchmarks import tape_programs as programs
from tests.helpers import assert_matches, close, leaf


def test_billiards():
    cue = leaf([[0.4, 0.5], [1.5, 0.02]])
    (gradient,) = torch.autograd.grad(programs.billiards(cue, steps=200), cue)
    assert gradient.abs().min() > 1e-3  # the shot reaches the last ball
    dl.gradcheck(programs.billiards, cue, steps=200)


def test_wave():
    def laplacian(h):
        return h[:-2, 1:-1] + h[2:, 1:-1] + h[1:-1, :-2] + h[1:-1, 2:] - 4 * h[1:-1, 1:-1]

    def reference(start):
        before = now = start
        for _ in range(28):
            pull = programs.COURANT_SQUARED * laplacian(now) + programs.DAMPING * laplacian(now - before)
            before, now = now, torch.nn.functional.pad((2 * now - before)[1:-1, 1:-1] + pull, (1, 1, 1, 1))
        return (now - programs.ripples(len(start), 3)).square().mean()

    assert_matches(lambda start: programs.wave(start, steps=30), reference, leaf(torch.rand(45, 45)))


def test_volume_renderer():
    density = leaf(programs.cloud(8))
    dl.gradcheck(programs.volume, density, pixels=20)
    single = density.detach().float().requires_grad_()
    exact, rounded = (torch.autograd.grad(programs.volume(own, pixels=20), own)[0] for own in (density, single))
    close(rounded.double(), exact, 1e-3)

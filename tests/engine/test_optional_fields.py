"""A `defaults` hook may leave a field out of a state."""

import torch

import difflab as dl
from difflab.drawing import film
from difflab.language import ti


@dl.stage
def drift(now, next, p, i):
    next.x[i] = now.x[i] + 1
    if ti.static(p.has_wind):
        next.x[i] += now.wind[i]
        next.wind[i] = now.wind[i]


class Drift(dl.Simulator):
    def __init__(self):
        super().__init__(state={"x": [0.0, 1.0], "wind": [0.0, 0.0]}, stages=())

    def defaults(self, shapes):
        return {} if "wind" in shapes else {"wind": None}

    def build(self, shapes):
        return dl.Step([drift.over(2)], options={"has_wind": "wind" in shapes})


def test_a_field_is_in_the_states_that_were_given_it():
    sim = Drift()
    for fields, expected in (({}, [3, 4]), ({"wind": [1, 2]}, [6, 10]), ({"wind": 2}, [9, 10])):
        path = dl.rollout(sim, sim.initial_state(**fields), 3)
        assert hasattr(path, "wind") == bool(fields)
        assert torch.equal(path.x[-1, 0], torch.tensor(expected).float())
        assert len(list(film.frames(sim, path))) == 4

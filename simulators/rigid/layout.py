"""The stages of a rigid-body step in their order, and the scratch fields between them."""

from typing import Any, NamedTuple

from torch import Tensor

import difflab as dl
from difflab.simulators.rigid import (
    contacts,
    elimination,
    energy,
    events,
    geometry,
    impacts,
    interior,
    modes,
    newton,
    passing,
    physics,
)

Fields = dict[str, Any]


class Layout(NamedTuple):
    bodies: int
    joints: int
    springs: int
    max_contacts: int | None
    rounds: int
    may_pile: bool  # without it there is no Newton step, which doubles the time to compile
    may_fix: bool  # whether a body has two pins in the world

    @staticmethod
    def of(bodies: int, joints: Tensor, springs: int, max_contacts: int | None, rounds: int) -> "Layout":
        pinned = [max(pair) for pair in joints.tolist() if min(pair) < 0]
        may_pile, may_fix = not _is_one_piece(bodies, joints), len(set(pinned)) < len(pinned)
        return Layout(bodies, len(joints), springs, max_contacts, rounds, may_pile, may_fix)

    @property
    def expected_contacts(self) -> int:
        return 5 * self.bodies - 1 if self.max_contacts is None else self.max_contacts

    @property
    def contacts(self) -> Any:
        return dl.capacity("contacts_found", self.expected_contacts) if self.max_contacts is None else self.max_contacts

    @property
    def links(self) -> Any:
        return self.contacts + self.joints

    @property
    def events(self) -> Any:
        return dl.capacity("event_count", expected=self.bodies if self.may_pile else 1)

    @property
    def passes(self) -> int:
        return 1 + self.rounds  # the first applies the last step's loads

    def step(self) -> dl.Step:
        bodies, links = self.bodies, self.links
        operations = elimination.operation_room(self.joints + self.expected_contacts)
        copies = {name: f"trial_{name}" for name in newton.TRIED}
        newton_step = (
            newton.widen_rows.over(links, count="piled_links"),
            modes.find_modes.over().bind(**copies),
            interior.settle_modes.over().bind(**copies),
            newton.adopt_mode.over(links, 2, count="piled_links"),
            newton.ASSEMBLE_MASS.over(bodies, 2, count="piled_bodies"),
            newton.ASSEMBLE_LINK.over(2 * links, 2, count="piled_ends"),
            elimination.eliminate.over(2 * operations, count="elimination_count", in_order=True),
            newton.APPLY_SOLUTION.over(links, 2, count="piled_links"),
        )
        stages: tuple[Any, ...] = (
            physics.gather.over(bodies),
            physics.pull.over(self.springs),
            physics.kick.over(bodies),
            events.find_impacts.over(),
            impacts.collide.over(self.events, in_order=True),
            contacts.bound_reach.over(bodies),
            dl.Neighbours("centre", radius="reach"),
            contacts.find_contacts.over().bind(rounds=self.passes),
            physics.aim_joint.over(self.joints),
            physics.refine_time.over(contacts.REFINEMENTS * self.contacts, count="refinement_count", in_order=True),
            physics.aim_contact.over(self.contacts, count="contact_count"),
            physics.recall.over(links, count="link_count"),
            physics.push.over(self.passes * links, count="turn_count", in_order=True),
            *(newton_step if self.may_pile else ()),
            energy.sum_body_energy.over(bodies, count="balanced_bodies"),
            energy.sum_dissipation.over(self.contacts, count="balanced_contacts"),
            energy.balance.over(bodies, count="balanced_bodies"),
            physics.remember.over(links, count="link_count"),
            physics.land.over(bodies),
            passing.check_paths.over(),
        )
        alarms = {
            "crowded": f"there were more than {self.max_contacts} points of contact. Raise max_contacts.",
            "overwhelmed": events.OVERWHELMED,
            "is_too_coarse": passing.TOO_COARSE,
        }
        options = {"may_pile": self.may_pile, "may_fix": self.may_fix}
        return dl.Step(stages, scratch=self._scratch(), options=options, alarms=alarms, finer_if="is_too_coarse")

    def _scratch(self) -> Fields:
        bodies, links = self.bodies, self.links
        return {
            **dict.fromkeys(("pose", "unkicked", "force"), (bodies + 1, 3)),
            **events.scratch(bodies, self.events),
            **({} if self.max_contacts is None else {"contacts_found": dl.integers()}),
            **dict.fromkeys(("link_count", "contact_count", "refinement_count", "turn_count"), dl.integers()),
            **dict.fromkeys(("crowded", "overwhelmed", "is_too_coarse"), dl.integers()),
            **dict.fromkeys(("balanced_bodies", "balanced_contacts"), dl.integers()),
            **dict.fromkeys(("island", "is_struck"), dl.integers(bodies)),
            "energy": (bodies, 4),
            "dissipation": (bodies, 3),
            "adjustment": (bodies, 2),
            "centre": (bodies, 2),
            "reach": (bodies,),
            "links": dl.integers(links, geometry.LINK_SIZE),
            "slots": dl.integers(links),  # each link's row of `load`, or -1
            "taken": dl.integers(self.joints + 4 * bodies),
            "claims": dl.integers(links, 2),  # the row that each contact wants, and whether it may bear weight
            "slack": (links, 2),  # the speed and the overlap that each contact takes for rounding
            "incoming": (links, 2),  # each contact's speed and slip
            "guess": (links, 2),
            "back": dl.integers(links, 2),
            "latest": dl.integers(bodies + 1),
            "times": (links, contacts.REFINEMENTS + 1),
            "rows": (links, 2, 2, 3),
            "give": (links, 2, 2),
            "target": (links, 2, 2),
            "impulses": (1 + self.passes * links, 2, 2),
            "changes": (1 + 2 * self.passes * links, 3, 2),
            **(self._newton_scratch() if self.may_pile else {}),
        }

    def _newton_scratch(self) -> Fields:
        bodies, links, expected = self.bodies, self.links, self.joints + self.expected_contacts
        solved = {
            "blocks": dl.doubles(elimination.block_room(bodies, expected), 2, 3, 3),
            **dict.fromkeys(("mode_change", "extra_change"), dl.doubles(bodies + 1, 2, 3)),
            **dict.fromkeys(("law_offset", "extra_impulse"), dl.doubles(links, 2, 2)),
            "law_slope": dl.doubles(links, 2, 2, 2),
        }
        return {
            **dict.fromkeys(("piled_bodies", "piled_links", "piled_ends", "elimination_count"), dl.integers()),
            **dict.fromkeys(("is_piled", "degree", "rank", "order"), dl.integers(bodies)),
            "heaviest": (bodies,),  # the greatest mass in each island
            "to_reference": dl.integers(bodies + 1),  # from each body to the one that gives its normals
            "first_count": dl.integers(),  # of the operations, those of the first system
            "is_factored": dl.transient(dl.integers(bodies)),
            "block_of": dl.integers(bodies + 1, bodies + 1),
            "operations": dl.integers(elimination.operation_room(expected), 4),
            "modes": dl.integers(links, 2, 2),  # in each column: the mode, and the sign of a sliding friction
            "last_switch": dl.integers(bodies, 2),  # the last trial in which one of an island's modes changed
            "double_rows": dl.doubles(links, 2, 2, 3),
            **solved,
            **{f"trial_{name}": dl.transient(solved[name]) for name in newton.TRIED},
            **interior.scratch(bodies, links),
        }


def _is_one_piece(bodies: int, joints: Tensor) -> bool:
    """Whether joints connect all the bodies, other than through the world."""
    pieces = [{body} for body in range(bodies)]
    for a, b in joints.tolist():
        if min(a, b) >= 0:
            joined = pieces[a] | pieces[b]
            for body in joined:
                pieces[body] = joined
    return len(pieces[0]) == bodies

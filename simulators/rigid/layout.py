"""The stages of a rigid-body step in their order, and the scratch fields between them."""

from typing import Any, NamedTuple

from torch import Tensor

import difflab as dl
from difflab.simulators.rigid import contacts, elimination, energy, geometry, newton, physics

Fields = dict[str, Any]


class Layout(NamedTuple):
    bodies: int
    joints: int
    springs: int
    max_contacts: int
    rounds: int
    may_pile: bool  # without it there is no Newton step, which doubles the time to compile

    @staticmethod
    def of(bodies: int, joints: Tensor, springs: int, max_contacts: int, rounds: int) -> "Layout":
        return Layout(bodies, len(joints), springs, max_contacts, rounds, not _is_one_piece(bodies, joints))

    @property
    def links(self) -> int:
        return self.joints + self.max_contacts

    @property
    def passes(self) -> int:
        return 1 + self.rounds  # the first applies the last step's loads

    def step(self) -> dl.Step:
        bodies, links = self.bodies, self.links
        operations = elimination.operation_room(links)
        newton_step = (
            newton.assemble_mass.over(bodies, 2, count="piled_bodies"),
            newton.find_error.over(links, 2, count="piled_links"),
            newton.assemble_link.over(2 * links, 2, count="piled_ends"),
            elimination.eliminate.over(2 * operations, count="elimination_count", in_order=True),
            newton.propose.over(links, 2, count="piled_links"),
            newton.find_blockers.over(),
            newton.accept.over(links, 2, count="piled_links"),
        )
        stages: tuple[Any, ...] = (
            physics.gather.over(bodies),
            physics.pull.over(self.springs),
            physics.kick.over(bodies),
            contacts.bound_reach.over(bodies),
            dl.Neighbours("x", radius="reach"),
            contacts.find_contacts.over().bind(rounds=self.passes),
            physics.aim_joint.over(self.joints),
            physics.refine_time.over(contacts.REFINEMENTS * self.max_contacts, count="refinement_count", in_order=True),
            physics.aim_contact.over(self.max_contacts, count="contact_count"),
            physics.recall.over(links, count="link_count"),
            physics.push.over(self.passes * links, count="turn_count", in_order=True),
            *(newton_step if self.may_pile else ()),
            energy.sum_body_energy.over(bodies, count="balanced_bodies"),
            energy.sum_dissipation.over(self.max_contacts, count="balanced_contacts"),
            energy.balance.over(bodies, count="balanced_bodies"),
            physics.remember.over(links, count="link_count"),
            physics.land.over(bodies),
        )
        alarms = {"crowded": f"there were more than {self.max_contacts} points of contact. Raise max_contacts."}
        return dl.Step(stages, scratch=self._scratch(), options={"may_pile": self.may_pile}, alarms=alarms)

    def _scratch(self) -> Fields:
        bodies, links = self.bodies, self.links
        return {
            **dict.fromkeys(("pose", "unkicked", "force", "velocity"), (bodies + 1, 3)),
            **dict.fromkeys(
                ("link_count", "contact_count", "refinement_count", "turn_count", "crowded"), dl.integers()
            ),
            **dict.fromkeys(("balanced_bodies", "balanced_contacts"), dl.integers()),
            **dict.fromkeys(("island", "is_struck"), dl.integers(bodies)),
            "energy": (bodies, 4),
            "dissipation": (bodies, 3),
            "adjustment": (bodies, 2),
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
        bodies, links = self.bodies, self.links
        return {
            **dict.fromkeys(("piled_bodies", "piled_links", "piled_ends", "elimination_count"), dl.integers()),
            **dict.fromkeys(("is_piled", "degree", "rank", "order"), dl.integers(bodies)),
            "block_of": dl.integers(bodies + 1, bodies + 1),
            "operations": dl.integers(elimination.operation_room(links), 4),
            "blocks": (elimination.block_room(bodies, links), 2, 3, 3),
            **dict.fromkeys(("error", "penalty", "proposal", "extra_impulse"), (links, 2, 2)),
            "share": (links, 2),
            "blocker": dl.integers(bodies, 2),
            "extra_change": (bodies + 1, 2, 3),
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

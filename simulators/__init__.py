"""The built-in physics."""

from difflab.simulators.billiards.table import Billiards
from difflab.simulators.electric import Electric
from difflab.simulators.rigid.rigid_bodies import RigidBodies
from difflab.simulators.springs.mass_spring import MassSpring
from difflab.simulators.water.pool import Water

__all__ = ["Billiards", "Electric", "MassSpring", "RigidBodies", "Water"]

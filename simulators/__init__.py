"""The built-in physics."""

from difflab.simulators.articulated.legged.robot import Legged
from difflab.simulators.articulated.robot import Articulated
from difflab.simulators.billiards.table import Billiards
from difflab.simulators.electric import Electric
from difflab.simulators.fluid.fluid import Fluid
from difflab.simulators.mpm.continuum import MPM
from difflab.simulators.mpm.shape_distance import shape_distance
from difflab.simulators.mpm.shapes import Box, Capsule, Cylinder, HalfSpace, Silhouette, Sphere
from difflab.simulators.mpm.tools import Tool
from difflab.simulators.rigid.rigid_bodies import RigidBodies
from difflab.simulators.scene_files import FromScene, Scene
from difflab.simulators.smoke.flow import Smoke
from difflab.simulators.springs.mass_spring import MassSpring
from difflab.simulators.water.pool import Water
from difflab.simulators.water.tank import Tank

__all__ = [
    "MPM",
    "Articulated",
    "Billiards",
    "Box",
    "Capsule",
    "Cylinder",
    "Electric",
    "Fluid",
    "FromScene",
    "HalfSpace",
    "Legged",
    "MassSpring",
    "RigidBodies",
    "Scene",
    "Silhouette",
    "Smoke",
    "Sphere",
    "Tank",
    "Tool",
    "Water",
    "shape_distance",
]

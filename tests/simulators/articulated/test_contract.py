import mujoco
import numpy as np
import pytest
import torch

from difflab.simulators import Articulated
from tests.contract import SimulatorContract
from tests.simulators.articulated import oracle
from tests.simulators.articulated.test_actuation import PUPPET

CREATURE = """
<mujoco>
  <option timestep="0.004" {option}/>
  <default>
    <geom friction="0.7 0.02 0.01" solref="0.03 0.9" solimp="0.5 0.9 0.02 0.4 2" margin="0.002"/>
    <joint damping="0.05" armature="0.01" frictionloss="0.01" stiffness="0.2" solimplimit="0.3 0.9 0.2 0.5 2"/>
  </default>
  <worldbody>
    <geom name="floor" type="plane" size="1 1 1" friction="0.5 0.01 0.005"/>
    <body name="trunk" pos="0 0 0.09" euler="5 10 20">
      <joint type="free"/>
      <geom name="trunk" type="{trunk}" size="0.06 0.09 0.07" condim="{dimension}"/>
      <body name="leg" pos="0.1 0 0.05">
        <joint name="hip" axis="0.2 1 0" range="-10 15"/>
        <joint name="knee" type="slide" axis="1 0 0.3" range="-0.02 0.02"/>
        <geom name="leg" type="capsule" fromto="0 0 0 0.15 0.02 -0.08" size="0.03"/>
      </body>
      <body name="tail" pos="-0.12 0 0.02">
        <joint name="tail" type="ball" range="0 15"/>
        <geom size="0.04" pos="-0.06 0 0"/>
      </body>
    </body>
    <body name="toy" pos="0.02 0.01 0.24" euler="10 0 5"><freejoint/><geom type="{toy}" size="0.05 0.04 0.03"/></body>
  </worldbody>
  <contact><pair geom1="floor" geom2="leg" friction="0.6 0.8 0.01 0.01 0.01"
                 solref="-2000 -60" margin="0.003"/></contact>
  <tendon>
    <fixed name="cord" stiffness="3" damping="0.1" frictionloss="0.02" range="-0.1 0.1">
      <joint joint="hip" coef="0.7"/><joint joint="knee" coef="-2"/>
    </fixed>
  </tendon>
  <equality><{equality} body1="tail" body2="leg" anchor="0.02 0 0.05"
             solref="0.3 1" solimp="0.1 0.3 0.1 0.5 2"/></equality>
  <actuator>
    <motor joint="tail" gear="0.3 0.2 0.1" ctrlrange="-0.8 0.8"/>
    <position joint="knee" kp="5" kv="0.5"/>
    <general tendon="cord" gaintype="affine" gainprm="1 0.2 0.05" biastype="affine" biasprm="0.1 -1 -0.2"/>
  </actuator>
</mujoco>
"""


class Contract(SimulatorContract):
    """A creature lands with a toy on its back."""

    steps, compiles_slowly, single_tolerance = 50, True, 5e-3
    impacts = "exact"

    def model(self):
        return oracle.converged(mujoco.MjModel.from_xml_string(self.xml))

    def make(self, **placement):
        return Articulated(self.model(), impacts=self.impacts, **placement)

    def start(self, sim, batch):
        draw, m = np.random.default_rng(1), self.model()
        qpos, qvel = m.qpos0 + 0.005 * draw.normal(size=(batch, m.nq)), 0.3 * draw.normal(size=(batch, m.nv))
        return {"qpos": torch.tensor(qpos), "qvel": torch.tensor(qvel)}

    @pytest.mark.recompiles
    def test_second_derivatives_match_differences_of_gradients(self, sim, given):
        """A pair takes the greater of two frictions, so equal ones are on a kink."""
        friction = given["geom_friction"] * (1 + torch.rand(given["geom_friction"].shape).to(sim.device) / 100)
        super().test_second_derivatives_match_differences_of_gradients(sim, given | {"geom_friction": friction})

    def renderer(self, sim):
        return lambda state: torch.cat(sim.poses(state), 2)[:, None]

    def test_values_and_gradients_match_plain_torch(self, sim, given):
        """Here the reference is MuJoCo, and its finite differences."""
        m = self.model()
        run = oracle.Run(
            m, *(given[name][0].cpu().numpy() for name in ("qpos", "qvel")), given["actions"][:, 0].cpu().numpy()
        )
        assert any(geoms for *_, geoms in run.constraints)
        assert oracle.long_error(m, sim, run, self.steps) < 1e-9
        assert oracle.gradient_error(m, sim, run, self.steps, most_bend=1) < 1e-5  # its one window is always judged


class TestEuler(Contract):
    xml = CREATURE.format(option="", trunk="capsule", toy="sphere", dimension=3, equality="connect")


@pytest.mark.slow
class TestImplicitInAFluid(Contract):
    option = 'integrator="implicitfast" cone="elliptic" impratio="3" density="200" viscosity="0.3" wind="0.3 0 0.1"'
    xml = CREATURE.format(option=option, trunk="box", toy="sphere", dimension=6, equality="weld")


@pytest.mark.slow
class TestRungeKutta(Contract):
    xml = CREATURE.format(option='integrator="RK4"', trunk="sphere", toy="capsule", dimension=4, equality="weld")


@pytest.mark.slow
class TestPuppet(Contract):
    """It has muscles, spatial tendons, a mocap body and delays. One that holds its control would be on a jump."""

    steps = 20
    xml = PUPPET.format(integrator="Euler").replace('delay="0.008"', 'delay="0.007"').replace("0.4 0.08", "0.4 0.04")


@pytest.mark.slow
class TestLongChain(Contract):
    """It falls freely, and then onto a ball."""

    link = '<body pos="0.05 0 0"><joint axis="0 1 {}" damping="0.5" armature="0.01" range="-20 20"/>{}'
    geom = '<geom size="0.02" contype="0" solimp="0.01 0.9 0.02"/>'
    links = "".join(map(link.format, [0, 1] * 13, [geom] * 26)) + "</body>" * 26
    xml = f"""
    <mujoco>
      <option timestep="0.004"/>
      <worldbody><geom size="0.2" pos="1 0 -0.28" solimp="0.01 0.9 0.02"/>{links}</worldbody>
      <actuator><motor joint="first"/></actuator>
    </mujoco>""".replace("<joint ", '<joint name="first" ', 1)


@pytest.mark.slow
class TestTrend(TestEuler):
    """Differences cannot judge this gradient: `test_impacts.py` does."""

    impacts = "trend"
    test_values_and_gradients_match_plain_torch = test_linearise_equals_finite_differences = None
    test_gradients_match_finite_differences = test_second_derivatives_match_differences_of_gradients = None

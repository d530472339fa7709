<mujoco model="cube">
  <!-- Four timesteps to a sample at 148 Hz. The cube's priority makes its surface the contact's.
       Its impedance starts near zero, so that the force has no jump for a gradient to overlook. -->
  <option timestep="0.0016891891891891893" cone="elliptic"/>
  <worldbody>
    <geom name="table" type="plane" size="1 1 0.1"/>
    <body name="cube" pos="0 0 0.2">
      <freejoint/>
      <inertial pos="0 0 0" mass="0.37" diaginertia="0.00081 0.00081 0.00081"/>
      <geom name="cube" type="box" size="0.0524 0.0524 0.0524" priority="1" condim="6" friction="0.4 0.002 0.001"
            solimp="0.01 0.7 0.003" rgba="0.94 0.7 0.16 1"/>
    </body>
  </worldbody>
</mujoco>

<mujoco model="double pendulum">
  <!-- A first guess: two uniform rods, whose masses and lengths are 30% off what the recording's authors found. -->
  <option timestep="0.001" integrator="RK4" gravity="0 0 -9.8086"/>
  <default>
    <joint axis="0 1 0" damping="0.0001" frictionloss="0.0001"/>
    <geom type="capsule" size="0.008" contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <body name="first">
      <joint name="first"/>
      <inertial pos="0 0 0.1123" mass="0.1219" diaginertia="0.000512 0.000512 0.000005"/>
      <geom fromto="0 0 0 0 0 0.2245" rgba="0.16 0.43 0.86 1"/>
      <body name="second" pos="0 0 0.2245">
        <joint name="second"/>
        <inertial pos="0 0 0.1123" mass="0.0963" diaginertia="0.000404 0.000404 0.000005"/>
        <geom fromto="0 -0.02 0 0 -0.02 0.2245" rgba="0.94 0.7 0.16 1"/>
      </body>
    </body>
  </worldbody>
</mujoco>

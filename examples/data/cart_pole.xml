<mujoco model="cart-pole">
  <!-- The pole is upright at an angle of 0. The motor is too weak to raise it in one swing. -->
  <option timestep="0.01"/>
  <default>
    <geom contype="0" conaffinity="0"/>
  </default>
  <worldbody>
    <geom type="plane" size="3 3 0.1"/>
    <geom type="capsule" fromto="-1.9 0 1.15 1.9 0 1.15" size="0.015" rgba="0.5 0.5 0.5 1"/>
    <body name="cart" pos="0 0 1.15">
      <joint name="slide" type="slide" axis="1 0 0" range="-1.7 1.7" damping="0.05"/>
      <geom type="box" size="0.18 0.08 0.07" mass="1" rgba="0.16 0.43 0.86 1"/>
      <body name="pole" pos="0 -0.12 0">
        <joint axis="0 1 0" damping="0.001"/>
        <geom type="capsule" fromto="0 0 0 0 0 1" size="0.03" mass="0.1" rgba="0.94 0.7 0.16 1"/>
      </body>
    </body>
  </worldbody>
  <actuator>
    <motor joint="slide" gear="7" ctrlrange="-1 1"/>
  </actuator>
</mujoco>

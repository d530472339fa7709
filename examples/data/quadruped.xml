<mujoco model="quadruped">
  <compiler angle="radian"/>
  <option timestep="0.004" integrator="implicitfast"/>
  <default>
    <joint axis="0 1 0" damping="1" armature="0.01"/>
    <geom type="capsule" conaffinity="0" rgba="0.35 0.4 0.5 1"/>
    <position kp="50" forcerange="-30 30"/>
    <default class="foot"><geom type="sphere" size="0.025" pos="0 0 -0.21" mass="0.05" rgba="0.9 0.5 0.1 1"/></default>
  </default>
  <worldbody>
    <geom type="plane" size="0 0 1" conaffinity="1"/>
    <body name="trunk" pos="0 0 0.45">
      <freejoint/>
      <geom type="box" size="0.2 0.07 0.05" mass="5"/>
      <body pos="0.19 -0.06 0">
        <joint name="front_right_roll" axis="1 0 0" range="-0.8 0.8"/>
        <geom type="sphere" size="0.045" mass="0.6"/>
        <body pos="0 -0.07 0">
          <joint name="front_right_hip" range="-0.7 3"/>
          <geom size="0.02" mass="1" fromto="0 0 0 0 0 -0.21"/>
          <body pos="0 0 -0.21">
            <joint name="front_right_knee" range="-2.8 -0.8"/>
            <geom size="0.012" mass="0.15" fromto="0 0 0 0 0 -0.19"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body pos="0.19 0.06 0">
        <joint name="front_left_roll" axis="1 0 0" range="-0.8 0.8"/>
        <geom type="sphere" size="0.045" mass="0.6"/>
        <body pos="0 0.07 0">
          <joint name="front_left_hip" range="-0.7 3"/>
          <geom size="0.02" mass="1" fromto="0 0 0 0 0 -0.21"/>
          <body pos="0 0 -0.21">
            <joint name="front_left_knee" range="-2.8 -0.8"/>
            <geom size="0.012" mass="0.15" fromto="0 0 0 0 0 -0.19"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.19 -0.06 0">
        <joint name="rear_right_roll" axis="1 0 0" range="-0.8 0.8"/>
        <geom type="sphere" size="0.045" mass="0.6"/>
        <body pos="0 -0.07 0">
          <joint name="rear_right_hip" range="-0.7 3"/>
          <geom size="0.02" mass="1" fromto="0 0 0 0 0 -0.21"/>
          <body pos="0 0 -0.21">
            <joint name="rear_right_knee" range="-2.8 -0.8"/>
            <geom size="0.012" mass="0.15" fromto="0 0 0 0 0 -0.19"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
      <body pos="-0.19 0.06 0">
        <joint name="rear_left_roll" axis="1 0 0" range="-0.8 0.8"/>
        <geom type="sphere" size="0.045" mass="0.6"/>
        <body pos="0 0.07 0">
          <joint name="rear_left_hip" range="-0.7 3"/>
          <geom size="0.02" mass="1" fromto="0 0 0 0 0 -0.21"/>
          <body pos="0 0 -0.21">
            <joint name="rear_left_knee" range="-2.8 -0.8"/>
            <geom size="0.012" mass="0.15" fromto="0 0 0 0 0 -0.19"/>
            <geom class="foot"/>
          </body>
        </body>
      </body>
    </body>
  </worldbody>
  <actuator>
    <position joint="front_right_roll"/><position joint="front_right_hip"/><position joint="front_right_knee"/>
    <position joint="front_left_roll"/><position joint="front_left_hip"/><position joint="front_left_knee"/>
    <position joint="rear_right_roll"/><position joint="rear_right_hip"/><position joint="rear_right_knee"/>
    <position joint="rear_left_roll"/><position joint="rear_left_hip"/><position joint="rear_left_knee"/>
  </actuator>
  <keyframe>
    <key name="home" qpos="0 0 0.285 1 0 0 0 0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8"
         ctrl="0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8 0 0.9 -1.8"/>
  </keyframe>
</mujoco>

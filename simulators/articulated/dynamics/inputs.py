"""What an action drives besides the actuators: mocap bodies and applied forces. Its part begins at `p.first`."""

import difflab as dl
from difflab.language import Static, Value, func, ti
from difflab.simulators.articulated.dynamics.tree import centre_of
from difflab.simulators.articulated.spatial import quaternion_at, stage, three_of, wrench_at


@func
def mocap_pose(now: dl.Frame, p: dl.Frame, k: Value, has_place: Static, has_turn: Static) -> Value:
    """From the action if that has it, and else from the state."""
    place = three_of(p.action, p.first_place + 3 * k) if ti.static(has_place) else now.mocap_pos[k]
    turn = quaternion_at(p.action, p.first_turn + 4 * k) if ti.static(has_turn) else now.mocap_quat[k]
    return place, turn


@stage
def place_mocap(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    """To the kinematics a mocap body is a free one, whose coordinates follow all of `qpos`."""
    place, turn = mocap_pose(now, p, k, p.has_place, p.has_turn)
    pose, first = ti.Vector([*place, *turn]), now.qpos.shape[0] + 7 * k
    for entry in ti.static(range(7)):
        now.q[first + entry] += pose[entry]


@stage
def keep_mocap(now: dl.Frame, next: dl.Frame, p: dl.Frame, k: int) -> None:
    next.mocap_pos[k], next.mocap_quat[k] = mocap_pose(now, p, k, p.has_place, p.has_turn)


@stage
def apply_to_dof(now: dl.Frame, next: dl.Frame, p: dl.Frame, d: int) -> None:
    now.bias[d] -= p.action[p.first + d]


@stage
def apply_to_body(now: dl.Frame, next: dl.Frame, p: dl.Frame, body: int) -> None:
    """A force at its centre of mass and then a torque, along the world's axes."""
    arm, _ = centre_of(now, p, body)
    first = p.first + 6 * body
    now.bias_wrench[p.body_dof[body]] -= wrench_at(arm, three_of(p.action, first), three_of(p.action, first + 3))

import math

import pytest
import torch

from difflab.runtime import cgroups, memory

V2_MOUNT = "30 25 0:26 {} /sys/fs/cgroup rw,nosuid shared:4 - cgroup2 cgroup2 rw"
V1_MOUNTS = """37 36 0:33 {0} /sys/fs/cgroup/cpu rw - cgroup cgroup rw,cpu
40 36 0:36 {0} /sys/fs/cgroup/memory rw - cgroup cgroup rw,memory
46 36 0:42 / /sys/fs/cgroup/unified rw - cgroup2 cgroup2 rw"""


def v2(limit, usage, cache=0):
    """`file` also counts shared memory, which cannot be given up."""
    stat = f"anon 1\nfile {cache + 7}\nshmem 7\ninactive_file {cache - cache // 4}\nactive_file {cache // 4}"
    return {"memory.max": limit, "memory.current": usage, "memory.stat": stat}


def v1(limit, usage, cache=0):
    stat = f"inactive_file 1\nhierarchical_memory_limit {limit}\ntotal_inactive_file {cache}\ntotal_active_file 0"
    return {"memory.usage_in_bytes": usage, "memory.stat": stat}


@pytest.mark.parametrize(
    ("membership", "mounts", "groups", "free"),
    [
        ("0::/", V2_MOUNT.format("/"), {"": v2(1000, 300)}, 700),
        ("0::/", V2_MOUNT.format("/"), {"": v2(1000, 990, cache=800)}, 810),
        ("0::/", V2_MOUNT.format("/"), {"": v2(1000, 1100)}, 0),
        ("0::/", V2_MOUNT.format("/"), {"": v2("max", 300)}, math.inf),
        ("0::/job/step", V2_MOUNT.format("/"), {"job": v2(1000, 600), "job/step": v2("max", 100)}, 400),
        ("0::/job/step", V2_MOUNT.format("/"), {"job": v2(1000, 600), "job/step": v2(900, 100)}, 400),
        ("0::/job/a:b", V2_MOUNT.format("/"), {"job": v2(1000, 600), "job/a:b": v2(200, 100)}, 100),
        ("0::/job/step", V2_MOUNT.format("/"), {"job/other": v2(10, 5)}, math.inf),
        ("0::/pod/own", V2_MOUNT.format("/pod"), {"own": v2(1000, 300)}, 700),
        ("0::/../outside", V2_MOUNT.format("/"), {"": v2(1000, 300)}, math.inf),
        ("4:memory:/docker/a\n1:cpu:/\n0::/", V1_MOUNTS.format("/docker/a"), {"memory": v1(1000, 900, 500)}, 600),
        ("4:memory:/a/b", V1_MOUNTS.format("/"), {"memory/a": v1(1000, 900), "memory/a/b": v1(1000, 50)}, 100),
        ("4:memory:/a\n1:cpu:/b", V1_MOUNTS.format("/"), {"memory/a": v1(1000, 0), "memory/b": v1(10, 0)}, 1000),
        ("nonsense", V2_MOUNT.format("/"), {}, math.inf),
    ],
)
def test_the_tightest_group_counts(tmp_path, membership, mounts, groups, free):
    files = {"proc/self/cgroup": membership, "proc/self/mountinfo": f"25 1 8:1 / / rw - ext4 /dev/sda1 rw\n{mounts}"}
    files |= {f"sys/fs/cgroup/{group}/{name}": text for group in groups for name, text in groups[group].items()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    assert cgroups.free_memory(tmp_path) == free


def test_a_system_without_groups_has_no_limit(tmp_path):
    assert cgroups.free_memory(tmp_path) == math.inf


def test_a_rollout_that_outgrows_its_container_is_refused(monkeypatch):
    monkeypatch.setattr(cgroups, "free_memory", lambda: 2e8)
    with pytest.raises(ValueError, match=r"at least 0\.6 GB .* 0\.2 GB are free"):
        memory.check_memory(600, 600, None, 10**6, 1000, torch.device("cpu"))

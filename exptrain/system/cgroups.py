"""The control groups in which Linux keeps a container's or a job's limits. Other systems have none."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from exptrain.system.operating_system import CGROUP_MEMBERSHIP, CGROUPS


def cgroup_folders(controller: str, root: Path = CGROUPS, membership: Path = CGROUP_MEMBERSHIP) -> Iterator[Path]:
    """Our control group and those above it, in version 1 and 2. Any of them may set a limit."""
    with contextlib.suppress(OSError):
        for line in membership.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (root / controllers / step for step in (group, *group.parents))

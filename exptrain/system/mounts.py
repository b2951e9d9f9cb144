"""Whether a path is on a network file system, and whether other hosts see its locks."""

from pathlib import Path

import psutil

_NETWORKED = (
    *("nfs", "nfs4", "cifs", "smb3", "afs", "lustre", "gpfs", "beegfs", "ceph", "ceph-fuse", "glusterfs", "panfs"),
    *("wekafs", "pvfs2", "dvs", "gfs2", "ocfs2", "sshfs", "juicefs", "quobyte", "daos", "mfs"),
)
_LOCAL_LOCKS = {"nolock", "local_lock=all", "local_lock=flock", "localflock", "nobrl"}


def network_file_system(path: Path) -> str | None:
    """Its kind, such as `nfs4`, if `path` is or would be on one."""
    kind, _ = _mount_of(path)
    return kind if kind.lower() in _NETWORKED else None


def locks_stay_on_this_host(path: Path) -> bool:
    kind, options = _mount_of(path)
    return kind == "sshfs" or bool(options & _LOCAL_LOCKS)


def _mount_of(path: Path) -> tuple[str, set[str]]:
    real = path.resolve()
    above = [mount for mount in psutil.disk_partitions(all=True) if real.is_relative_to(mount.mountpoint)]
    # Of two mounts at one place, the later hides the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint), default=None)
    return (mount.fstype.removeprefix("fuse."), set(mount.opts.split(","))) if mount else ("", set())

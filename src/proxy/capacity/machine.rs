//! The memory that the system gives this process, and what is in use.

use std::{
    fs,
    num::NonZero,
    path::{Path, PathBuf},
};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

#[derive(Clone, Copy, Debug)]
pub struct Machine {
    pub memory: usize,
    /// The limit on the process's control group, which is how containers and systemd set one.
    pub container_limit: Option<usize>,
}

/// What is assumed where the system does not say, as in a chroot without `/proc`.
const UNKNOWN: Machine = Machine { memory: 2_000_000_000, container_limit: None };

impl Machine {
    pub fn read() -> Self {
        Self::try_read().unwrap_or(UNKNOWN)
    }

    fn try_read() -> Option<Self> {
        let mut system = System::new().ok()?;
        system.refresh_memory();
        let memory = NonZero::new(system.total_memory())?.get();
        let limits = sysinfo::get_current_pid().ok().and_then(|own| {
            system.refresh_processes_specifics(ProcessesToUpdate::Some(&[own]), false, ProcessRefreshKind::nothing());
            system.process(own)?.cgroup_limits()
        });
        let container_limit = limits.map(|limits| limits.total_memory).filter(|&limit| limit < memory);
        let bytes = |count: u64| usize::try_from(count).unwrap_or(usize::MAX);
        Some(Self { memory: bytes(memory), container_limit: container_limit.map(bytes) })
    }
}

/// `None` where the system does not say.
pub fn resident_memory() -> Option<usize> {
    memory_stats::memory_stats().map(|stats| stats.physical_mem)
}

/// The kernel's buffers for the container's sockets. They are not resident in the process, but
/// version 2 of control groups counts them against the limit, and cannot reclaim them.
pub struct SocketMemory {
    statistics: PathBuf,
}

impl SocketMemory {
    /// `None` unless they are counted.
    pub fn find() -> Option<Self> {
        Self::in_group(Path::new("/sys/fs/cgroup"), &fs::read_to_string("/proc/self/cgroup").ok()?)
    }

    fn in_group(root: &Path, membership: &str) -> Option<Self> {
        let group = membership.lines().find_map(|line| line.strip_prefix("0::/"))?;
        let found = Self { statistics: root.join(group).join("memory.stat") };
        found.bytes().map(|_| found)
    }

    pub fn bytes(&self) -> Option<usize> {
        fs::read_to_string(&self.statistics).ok()?.lines().find_map(|line| line.strip_prefix("sock "))?.parse().ok()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn socket_memory_is_read_from_the_processs_own_group() {
        let root = tempfile::tempdir().unwrap();
        let group = root.path().join("system.slice/penstock.service");
        fs::create_dir_all(&group).unwrap();
        fs::write(group.join("memory.stat"), "anon 8192\nsock_throttled 7\nsock 4096\n").unwrap();
        let bytes = |membership| SocketMemory::in_group(root.path(), membership).and_then(|found| found.bytes());
        assert_eq!(bytes("0::/system.slice/penstock.service\n"), Some(4096));
        assert_eq!(bytes("4:memory:/system.slice/penstock.service\n0::/\n"), None);
    }
}

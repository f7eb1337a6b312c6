//! How the process's descriptors are divided.

/// Standard streams, logs, the state file, Redis, the resolver, and the control thread's runtime.
const PROGRAM: usize = 16;

/// A thread's runtime.
const THREAD: usize = 4;

/// A thread's copy of a listener, and a connection that it has accepted there and has no room for yet.
const LISTENER: usize = 2;

const MAX_ADMIN: usize = 64;
const LEAST_ADMIN: usize = 8;

pub struct Descriptors {
    /// For connections to clients and to apps.
    pub traffic: usize,
    /// For connections to the admin port.
    pub admin: usize,
}

impl Descriptors {
    /// Raises the limit as far as it can be, and divides it.
    pub fn divide(threads: usize, listeners: usize) -> Self {
        let limit = rlimit::increase_nofile_limit(u64::MAX).map_or(1024, |limit| limit as usize);
        let admin = (limit / 64).clamp(LEAST_ADMIN, MAX_ADMIN);
        let reserved = PROGRAM + admin + threads * (THREAD + LISTENER * listeners);
        Self { traffic: limit.saturating_sub(reserved).max(2), admin }
    }
}

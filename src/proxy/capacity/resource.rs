//! The things that can run out.

use std::ops::Index;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Resource {
    /// Bytes, for connections, requests and buffers.
    Memory,
    /// Sockets, to clients and to apps.
    Descriptors,
    /// Client connections, which `max_connections` bounds.
    Connections,
}

#[derive(Default)]
pub struct PerResource<T> {
    memory: T,
    descriptors: T,
    connections: T,
}

impl Resource {
    pub fn name(self) -> &'static str {
        match self {
            Self::Memory => "memory",
            Self::Descriptors => "descriptors",
            Self::Connections => "connections",
        }
    }
}

impl<T> Index<Resource> for PerResource<T> {
    type Output = T;

    fn index(&self, resource: Resource) -> &T {
        match resource {
            Resource::Memory => &self.memory,
            Resource::Descriptors => &self.descriptors,
            Resource::Connections => &self.connections,
        }
    }
}

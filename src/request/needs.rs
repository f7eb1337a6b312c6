//! The facts that are worked out only if a rule or a route reads them.

#[derive(Clone, Copy, Debug, Default)]
pub struct Needs {
    pub path: bool,
    pub host: bool,
    pub geo: bool,
}

impl Needs {
    pub fn union(self, other: Self) -> Self {
        Self { path: self.path || other.path, host: self.host || other.host, geo: self.geo || other.geo }
    }
}

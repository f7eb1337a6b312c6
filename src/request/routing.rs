//! Which route serves a request.

use super::{HostPattern, Needs, PathPattern, Readings};

/// The name of the route that `[upstream]` makes.
pub const DEFAULT_ROUTE: &str = "default";

/// A route's name, and the requests that it asks for. An empty list is no condition.
#[derive(Clone, Debug, PartialEq)]
pub struct Selector {
    pub name: String,
    pub hosts: Vec<HostPattern>,
    pub paths: Vec<PathPattern>,
    /// The upstream's URL has a path, which requests must stay beneath.
    pub confined: bool,
}

/// Chooses among routes. The default has one route, which serves everything.
#[derive(Clone, Debug)]
pub struct Router {
    selectors: Vec<Selector>,
}

/// The route that serves a request.
#[derive(Clone, Copy, Debug)]
pub struct RouteId<'a> {
    /// Its position among the file's routes.
    pub index: usize,
    pub name: &'a str,
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum RouteError {
    #[error("no route serves this host and path")]
    NotFound,
    #[error("the path can be read as belonging to different routes")]
    Ambiguous,
    #[error("the path climbs out of its route")]
    Climbs,
}

impl Default for Selector {
    fn default() -> Self {
        Self { name: DEFAULT_ROUTE.into(), hosts: Vec::new(), paths: Vec::new(), confined: false }
    }
}

impl Selector {
    /// How closely it names the host. `None` if it does not serve it.
    fn host_rank(&self, host: &str) -> Option<usize> {
        if self.hosts.is_empty() {
            return Some(0);
        }
        self.hosts.iter().filter(|pattern| pattern.matches(host)).map(HostPattern::specificity).max()
    }

    /// How closely it names one reading of the path. `None` if it does not serve it.
    fn path_rank(&self, reading: &str) -> Option<usize> {
        if self.paths.is_empty() {
            return Some(0);
        }
        let matching = self.paths.iter().filter(|pattern| pattern.matches(reading, false));
        matching.map(|pattern| 1 + pattern.specificity()).max()
    }
}

impl Default for Router {
    fn default() -> Self {
        Self::new(vec![Selector::default()])
    }
}

impl Router {
    pub fn new(selectors: Vec<Selector>) -> Self {
        Self { selectors }
    }

    /// What the choice of a route depends on.
    pub fn needs(&self) -> Needs {
        Needs {
            geo: false,
            path: self.selectors.iter().any(|selector| !selector.paths.is_empty() || selector.confined),
            host: self.selectors.iter().any(|selector| !selector.hosts.is_empty()),
        }
    }

    /// The route with the most specific host, and then the longest path.
    ///
    /// A host that some route names is served only by routes that name it as closely. Every reading
    /// of the path must lead to the same route.
    pub(super) fn choose(&self, host: &str, readings: &Readings<'_>) -> Result<RouteId<'_>, RouteError> {
        let host_ranks = self.selectors.iter().filter_map(|selector| selector.host_rank(host));
        let best_host = host_ranks.max().ok_or(RouteError::NotFound)?;
        let mut choices = readings.iter().map(|reading| self.longest_path(host, best_host, reading));
        let first = choices.next().flatten();
        if choices.any(|other| other != first) {
            return Err(RouteError::Ambiguous);
        }
        let index = first.ok_or(RouteError::NotFound)?;
        let selector = &self.selectors[index];
        if selector.confined && readings.climbs() {
            return Err(RouteError::Climbs);
        }
        Ok(RouteId { index, name: &selector.name })
    }

    fn longest_path(&self, host: &str, host_rank: usize, reading: &str) -> Option<usize> {
        let mut best = None;
        for (index, selector) in self.selectors.iter().enumerate() {
            if selector.host_rank(host) == Some(host_rank)
                && let Some(rank) = selector.path_rank(reading)
            {
                best = best.max(Some((rank, index)));
            }
        }
        best.map(|(_, index)| index)
    }
}

//! Which route serves a request.

use super::{HostPattern, PathPattern, Readings, View};

/// The requests that a route asks for. An empty list is no condition.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Selector {
    pub hosts: Vec<HostPattern>,
    pub paths: Vec<PathPattern>,
}

/// What [`choose_route`] needs to know of a route.
pub trait Destination {
    fn selector(&self) -> &Selector;

    /// Whether the upstream's URL has a path, which requests must stay beneath.
    fn is_confined(&self) -> bool;
}

#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
pub enum RouteFault {
    #[error("no route serves this host and path")]
    NotFound,
    #[error("the path can be read as belonging to different routes")]
    Ambiguous,
    #[error("the path climbs out of its route")]
    Climbs,
}

/// The index of the route for `view`: the most specific host, then the longest path.
///
/// A host that some route names is served only by routes that name it as closely.
pub fn choose_route(routes: &[impl Destination], view: &View<'_>) -> Result<usize, RouteFault> {
    let host_rank = |selector: &Selector| match &selector.hosts[..] {
        [] => Some(0),
        hosts => hosts.iter().filter(|host| host.matches(&view.host())).map(HostPattern::specificity).max(),
    };
    let path_rank = |selector: &Selector, reading| match &selector.paths[..] {
        [] => Some(0),
        paths => paths.iter().filter(|path| path.matches(reading, false)).map(|path| 1 + path.specificity()).max(),
    };
    let best_host = routes.iter().filter_map(|route| host_rank(route.selector())).max();
    let mut choices = view.path.iter().map(|reading| {
        let selectors = routes.iter().map(Destination::selector).enumerate();
        let candidates = selectors.filter(|(_, selector)| best_host.is_some() && host_rank(selector) == best_host);
        candidates
            .filter_map(|(index, selector)| Some((path_rank(selector, reading)?, index)))
            .max()
            .map(|(_, index)| index)
    });
    let first = choices.next().flatten();
    if choices.any(|other| other != first) {
        return Err(RouteFault::Ambiguous);
    }
    let index = first.ok_or(RouteFault::NotFound)?;
    if routes[index].is_confined() && Readings::climbs(view.uri.path()) { Err(RouteFault::Climbs) } else { Ok(index) }
}

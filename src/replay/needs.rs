//! What a rule must know of a request, which a log may not have.

use http::{HeaderName, header};

use super::line::Line;
use crate::{
    config::{Charging, Kind, Route, Rule},
    request::Part,
};

enum Need {
    Header(HeaderName),
    /// Query values as they were. Penstock masks those that are keys.
    QueryValues,
    Duration,
    /// The cost that the app stated.
    StatedCost,
}

/// Each need, and what to say if it is not met.
pub struct Needs(Vec<(Need, String)>);

impl Needs {
    pub fn of(rule: &Rule, routes: &[Route]) -> Self {
        let header = |name: &HeaderName| (Need::Header(name.clone()), format!("the {name} header is not logged"));
        let routes_by_host = routes.iter().any(|route| !route.selector.hosts.is_empty());
        let mut needs = Vec::new();
        for matcher in rule.matchers() {
            needs.extend(matcher.headers.iter().map(|(name, _)| header(name)));
            needs.extend(
                (!matcher.hosts.is_empty() || (routes_by_host && !matcher.routes.is_empty()))
                    .then(|| header(&header::HOST)),
            );
        }
        needs.extend(rule.key.0.iter().filter_map(|part| match part {
            Part::Header(name) => Some(header(name)),
            Part::Cookie(_) => Some(header(&header::COOKIE)),
            Part::Bearer => Some(header(&header::AUTHORIZATION)),
            Part::Host => Some(header(&header::HOST)),
            Part::Query(name) => Some((Need::QueryValues, format!("the {name} parameter is masked"))),
            Part::Ip | Part::Network(_) | Part::Path | Part::Global => None,
        }));
        let durations = (Need::Duration, "the log has no durations".into());
        needs.extend(match (&rule.kind, rule.budget().map(|budget| &budget.charging)) {
            (Kind::Places { .. }, _) | (_, Some(Charging::AppTime)) => Some(durations),
            (_, Some(Charging::OnAnswer { header: Some(name), .. })) => {
                Some((Need::StatedCost, format!("the app's {name} header is not logged")))
            }
            _ => None,
        });
        Self(needs)
    }

    /// Why the line is not enough, if it is not.
    pub fn lacking(&self, line: &Line) -> Option<&str> {
        let met = |need: &Need| match need {
            Need::Header(name) => line.shows(name),
            Need::QueryValues => !line.uri.query().is_some_and(|query| query.contains("=***")),
            Need::Duration => line.duration.is_some(),
            Need::StatedCost => false,
        };
        self.0.iter().find(|(need, _)| !met(need)).map(|(_, why)| why.as_str())
    }
}

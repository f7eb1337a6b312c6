//! What a rule must know of a request, which a log may not have.

use http::{HeaderName, header};

use super::logged::LoggedRequest;
use crate::{
    config::{Charging, Kind, Rule},
    request::{Input, Router, parameter},
};

enum Need {
    Header(HeaderName),
    /// A query parameter as it was. Penstock masks those that are keys.
    Parameter(String),
    Duration,
    /// The cost that the app stated.
    StatedCost,
}

/// Each need, and what to say if it is not met.
pub struct Needs {
    all: Vec<(Need, String)>,
    /// How many of them, from the first, tell whether the rule matches.
    for_matching: usize,
}

impl Needs {
    pub fn of(rule: &Rule, router: &Router) -> Self {
        let header = |name: &HeaderName| (Need::Header(name.clone()), format!("the {name} header is not logged"));
        let masked = |name: &String| (Need::Parameter(name.clone()), format!("the {name} parameter is masked"));
        let mut needs = Vec::new();
        for matcher in rule.matchers() {
            needs.extend(matcher.queries.iter().map(|(name, _)| masked(name)));
            needs.extend(matcher.headers.iter().map(|(name, _)| header(name)));
            needs.extend(
                (!matcher.hosts.is_empty() || (router.needs().host && !matcher.routes.is_empty()))
                    .then(|| header(&header::HOST)),
            );
        }
        let for_matching = needs.len();
        needs.extend(rule.key.inputs().map(|input| match input {
            Input::Header(name) => header(&name),
            Input::Parameter(name) => masked(&name),
        }));
        let durations = (Need::Duration, "the log has no durations".into());
        needs.extend(match (&rule.kind, rule.budget().map(|budget| &budget.charging)) {
            (Kind::Places { .. }, _) | (_, Some(Charging::AppTime)) => Some(durations),
            (_, Some(Charging::OnAnswer { source: Some(source), .. })) => {
                Some((Need::StatedCost, format!("the cost in {source} is not logged")))
            }
            _ => None,
        });
        Self { all: needs, for_matching }
    }

    /// Why the line is not enough, if it is not, and whether it still tells if the rule matches.
    pub fn lacking(&self, line: &LoggedRequest) -> Option<(&str, bool)> {
        let met = |need: &Need| match need {
            Need::Header(name) => line.shows(name),
            Need::Parameter(name) => {
                !parameter(line.uri.query().unwrap_or_default(), name).any(|(_, value)| value == "***")
            }
            Need::Duration => line.duration.is_some(),
            Need::StatedCost => false,
        };
        let index = self.all.iter().position(|(need, _)| !met(need))?;
        Some((&self.all[index].1, index >= self.for_matching))
    }

    /// The needs for headers that a server may write as `-` on every line, as Traefik does.
    fn droppable(&self) -> impl Iterator<Item = (&HeaderName, &String)> {
        self.all.iter().filter_map(|(need, why)| match need {
            Need::Header(name) if name == header::REFERER || name == header::USER_AGENT => Some((name, why)),
            _ => None,
        })
    }

    /// What to say if no line ever [shows](Self::is_shown_by) such a header.
    pub fn may_be_dropped(&self) -> Option<String> {
        self.droppable().next().map(|(_, why)| why.clone())
    }

    pub fn is_shown_by(&self, line: &LoggedRequest) -> bool {
        line.claims.is_some() || self.droppable().all(|(name, _)| line.headers.contains_key(name))
    }
}

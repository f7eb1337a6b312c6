//! What came of sending a request, and what its rules charge for that.

use std::sync::atomic::Ordering::Relaxed;

use http::{HeaderMap, StatusCode};

use super::{cost::cost_in_header, permit::Permit};
use crate::{
    algorithm::Span,
    config::{APP_TIME_TOKEN, Charging, CostSource},
    request::printable,
};

#[derive(Clone, Copy)]
pub enum Reply<'a> {
    Answered(StatusCode, &'a HeaderMap),
    /// The app may have got it, and crashed or was late. It counts as the status that the client gets for that.
    Failed(StatusCode),
    /// The app may have got it, and its client broke it off. It counts whatever the rule's statuses.
    Unanswered,
    /// The app never got it.
    Unsent,
}

impl Reply<'_> {
    /// What a permit is charged for a reply that came after `took`. `None` if that depends on the body.
    pub(super) fn cost(self, permit: &Permit, took: Span) -> Option<u64> {
        let has_body = matches!(self, Self::Answered(status, _) if status != StatusCode::SWITCHING_PROTOCOLS);
        let (statuses, source) = match (permit.rule.config.budget().map(|budget| &budget.charging), self) {
            (_, Self::Unsent) => return Some(0),
            (Some(Charging::AppTime), _) if has_body => return None,
            (Some(Charging::AppTime), _) => return Some(took.div_ceil(APP_TIME_TOKEN)),
            (Some(Charging::OnAnswer { statuses, source }), _) => (statuses, source),
            (Some(Charging::OnArrival) | None, _) => return Some(permit.cost),
        };
        let counts =
            |status: StatusCode| statuses.is_empty() || statuses.iter().any(|range| range.contains(&status.as_u16()));
        match (self, source) {
            (Self::Answered(status, _) | Self::Failed(status), _) if !counts(status) => Some(0),
            (Self::Answered(..), Some(CostSource::Fields(_))) if has_body => None,
            (Self::Answered(_, headers), Some(CostSource::Header(name))) if let Some(value) = headers.get(name) => {
                let stated = cost_in_header(value.as_bytes());
                if stated.is_none() && !permit.rule.has_logged_bad_cost.swap(true, Relaxed) {
                    let (rule, value) = (permit.rule.name(), printable(value.as_bytes()));
                    tracing::warn!(%rule, "the app's {name} is `{value}`, not a number, so `cost` is charged");
                }
                Some(stated.unwrap_or(permit.cost))
            }
            _ => Some(permit.cost),
        }
    }
}

//! A request that does not pass, and the response that it gets.

use bytes::Bytes;
use http::{HeaderMap, Response, StatusCode};

use super::{
    quota::Quota,
    response::{error_response, preflight_response, refusal_response},
    rule::ActiveRule,
};
use crate::{
    algorithm::Span,
    config::Refusal,
    request::{Facts, KeyError},
};

/// What stands for a rule's name in a refusal that is down to none.
pub const BAN: &str = "ban";
pub const PAUSE: &str = "pause";

pub struct Rejection<'a> {
    reason: Reason<'a>,
    /// Until the same request would pass without waiting. `None` if no wait would help.
    pub(super) wait: Option<Span>,
    pub(super) quota: Option<Quota>,
    /// Present if the client is a browser that a pass would let in.
    pub(super) check_page: Option<Box<Bytes>>,
    /// The settings for the response: the rule's, or else the file's.
    refusal: &'a Refusal,
    request_headers: &'a HeaderMap,
    is_preflight: bool,
}

pub(super) enum Reason<'a> {
    /// The rule refused the request.
    Rule(&'a ActiveRule),
    /// The rule cannot key the request.
    BadKey(&'a ActiveRule, Box<KeyError>),
    /// The address is banned from the whole site.
    Ban,
    /// The upstream is paused.
    Pause,
    /// Redis is down and `on_error` is "refuse", or Penstock is shutting down.
    Unavailable,
}

impl<'a> Reason<'a> {
    fn rule(&self) -> Option<&'a ActiveRule> {
        match self {
            Self::Rule(rule) | Self::BadKey(rule, _) => Some(rule),
            Self::Ban | Self::Pause | Self::Unavailable => None,
        }
    }
}

impl<'a> Rejection<'a> {
    pub(super) fn new(reason: Reason<'a>, facts: &'a Facts<'_>, default: &'a Refusal) -> Self {
        Self {
            refusal: reason.rule().map_or(default, |rule| &rule.config.refusal),
            reason,
            wait: None,
            quota: None,
            check_page: None,
            request_headers: facts.headers,
            is_preflight: facts.is_preflight(),
        }
    }

    /// The rule that it is down to, if it is down to one.
    pub fn rule(&self) -> Option<&'a ActiveRule> {
        self.reason.rule()
    }

    pub fn to_response(&self) -> Response<Bytes> {
        let error =
            |status, detail: Option<&str>| error_response(status, detail, self.request_headers, &self.refusal.cors);
        match &self.reason {
            Reason::Rule(rule) => self.refusal_by(rule.name()),
            Reason::Ban => self.refusal_by(BAN),
            Reason::Pause => self.refusal_by(PAUSE),
            Reason::BadKey(_, cause) if **cause == KeyError::NoAddress => {
                error(StatusCode::INTERNAL_SERVER_ERROR, Some(&cause.to_string()))
            }
            Reason::BadKey(_, cause) => error(StatusCode::BAD_REQUEST, Some(&cause.to_string())),
            Reason::Unavailable => error(StatusCode::SERVICE_UNAVAILABLE, None),
        }
    }

    fn refusal_by(&self, rule: &str) -> Response<Bytes> {
        if self.is_preflight
            && self.wait.is_some()
            && let Some(response) = preflight_response(self.request_headers, &self.refusal.cors)
        {
            return response;
        }
        let mut response =
            refusal_response(self.refusal, rule, self.wait, self.check_page.as_deref().cloned(), self.request_headers);
        if let Some(quota) = &self.quota {
            quota.write(response.headers_mut());
        }
        response
    }
}

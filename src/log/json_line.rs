//! A line of the access log in JSON, as the proxy writes it and `replay` reads it.
//!
//! Users' tools read these lines too, so the fields keep their names and their order.

use std::{borrow::Cow, net::IpAddr};

use serde::{Deserialize, Serialize};

use crate::algorithm::Span;

/// The status that is logged if the client left before it had one. It is nginx's code for that.
pub const CLIENT_LEFT: u16 = 499;

#[derive(Serialize, Deserialize)]
pub struct JsonLine<'a> {
    /// When the rules decided the request, before any hold, in RFC 3339.
    pub time: String,
    pub client: IpAddr,
    pub method: Cow<'a, str>,
    pub method_override: Option<Cow<'a, str>>,
    pub host: Option<Cow<'a, str>>,
    pub target: Cow<'a, str>,
    #[serde(default)]
    pub protocol: String,
    pub status: u16,
    #[serde(default)]
    pub bytes: u64,
    pub referer: Option<Cow<'a, str>>,
    pub user_agent: Option<Cow<'a, str>>,
    pub route: Option<Cow<'a, str>>,
    /// The rule that the outcome is down to.
    pub rule: Option<Cow<'a, str>>,
    pub outcome: Cow<'a, str>,
    /// From its arrival until it was sent to the app. `None` if it never was.
    #[serde(rename = "held_us")]
    pub held: Option<Span>,
    /// From then until the response head, or the failure.
    #[serde(rename = "upstream_us")]
    pub upstream: Option<Span>,
    #[serde(rename = "total_us")]
    pub total: Option<Span>,
    /// The app may have got it, and gave no answer.
    #[serde(default)]
    pub unanswered: bool,
    pub claims: Cow<'a, [LoggedClaim]>,
    /// From its sending until the app no longer counted as working. It is known only where something counts that.
    #[serde(rename = "app_us", skip_serializing_if = "Option::is_none")]
    pub app_time: Option<Span>,
}

#[derive(Clone, Serialize, Deserialize)]
pub struct LoggedClaim {
    pub rule: String,
    /// What the key is made of.
    pub by: String,
    /// The key's fingerprint.
    pub key: String,
    #[serde(default)]
    pub cost: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tier: Option<String>,
    /// The value of the rule's `cost_header`, or what its `cost_field` charged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stated: Option<String>,
}

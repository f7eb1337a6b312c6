//! One logged request, whatever the log's format.

use std::net::IpAddr;

use http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode, Uri, header};
use percent_encoding::{AsciiSet, CONTROLS, percent_encode};

use crate::{
    algorithm::{Span, Timestamp},
    config::Rule,
    log::{CLIENT_LEFT, LoggedClaim},
    request::{X_FORWARDED_FOR, parse_address},
};

pub struct LoggedRequest {
    pub time: Timestamp,
    /// The log has whole seconds only.
    pub coarse: bool,
    pub peer: IpAddr,
    pub method: Method,
    pub uri: Uri,
    pub headers: HeaderMap,
    pub logged_headers: LoggedHeaders,
    pub status: StatusCode,
    /// Until the app answered.
    pub duration: Option<Span>,

    // Only Penstock's own JSON has the rest.
    pub claims: Option<Vec<LoggedClaim>>,
    /// From the response head until the app no longer counted as working.
    pub working: Span,
    /// From then to the response's end.
    pub sending: Span,
    /// How long a client stayed that left before its request was forwarded.
    pub left_after: Option<Span>,
    pub unanswered: bool,
    pub unsent: bool,
    pub was_refused: bool,
    pub reached_the_rules: bool,
}

/// The headers that a line would show if the request had them.
#[derive(Clone, Copy, PartialEq)]
pub enum LoggedHeaders {
    /// Only those that it does show.
    Present,
    /// Those, and Referer and User-Agent.
    Combined,
    /// All but credentials, which Caddy leaves out.
    AllButCredentials,
}

impl LoggedRequest {
    /// `chain` is the peer's address, or a forwarded list that ends with it.
    pub(super) fn new(time: Timestamp, chain: &str, method: &[u8], target: &[u8], status: u16) -> Option<Self> {
        // Servers log targets that `Uri` does not take. Escaped, they read the same.
        const UNUSUAL: &AsciiSet = &CONTROLS.add(b' ').add(b'"').add(b'<').add(b'>').add(b'`');
        let uri = Uri::try_from(target).or_else(|_| percent_encode(target, UNUSUAL).to_string().parse()).ok()?;
        let (earlier, peer) = chain.rsplit_once(',').unwrap_or(("", chain));
        let mut line = Self {
            time,
            coarse: false,
            peer: parse_address(peer.trim())?,
            method: Method::from_bytes(method).ok()?,
            uri,
            headers: HeaderMap::new(),
            logged_headers: LoggedHeaders::Present,
            // Servers log 0 where the client left first.
            status: StatusCode::from_u16(if status == 0 { CLIENT_LEFT } else { status }).ok()?,
            duration: None,
            claims: None,
            working: Span::ZERO,
            sending: Span::ZERO,
            left_after: None,
            unanswered: false,
            unsent: false,
            was_refused: false,
            reached_the_rules: true,
        };
        line.add(X_FORWARDED_FOR.clone(), earlier.as_bytes());
        Some(line)
    }

    /// Adds a header, unless the log shows it as absent.
    pub(super) fn add(&mut self, name: HeaderName, value: &[u8]) {
        if let Some(value) = HeaderValue::from_bytes(value).ok().filter(|value| !value.is_empty() && value != "-") {
            self.headers.append(name, value);
        }
    }

    pub(super) fn shows(&self, name: &HeaderName) -> bool {
        match self.logged_headers {
            LoggedHeaders::AllButCredentials => name != header::COOKIE && name != header::AUTHORIZATION,
            LoggedHeaders::Combined if name == header::REFERER || name == header::USER_AGENT => true,
            _ => self.headers.contains_key(name),
        }
    }

    /// The claims that Penstock logged for a rule of this name and key.
    pub(super) fn claims_on(&self, rule: &Rule) -> impl Iterator<Item = &LoggedClaim> {
        self.claims.iter().flatten().filter(|claim| claim.rule == rule.name && claim.by == rule.key.to_string())
    }
}

//! The access log: what is noted about a request as it goes, and written when it ends.

mod line;

use std::{
    cell::RefCell,
    fs::File,
    io::{self, Write},
    net::IpAddr,
    rc::Rc,
    sync::Arc,
};

use http::{HeaderName, HeaderValue, Method, StatusCode, Uri, Version, header, request::Parts};
use serde::Serialize;

use super::{Local, Site};
use crate::{
    algorithm::Micros,
    config::{self, Charging, Config},
    limiter::{Cause, Claim, Decision, Outcome, Reply, Verdict},
    log::Sink,
    request::{Client, METHOD_OVERRIDES, Part},
};

pub struct AccessLog {
    target: config::AccessLog,
    sink: Arc<Sink>,
    json: bool,
    /// Query parameters whose values are keys.
    secrets: Vec<String>,
}

impl AccessLog {
    /// Lines keep their order over a reload, because the sink of the `earlier` log is taken over.
    pub fn open(config: &Config, earlier: Option<&Self>) -> io::Result<Option<Self>> {
        let Some(target) = config.log.access.clone() else { return Ok(None) };
        let output = open(&target)?;
        let sink = earlier.map_or_else(|| Sink::start(Box::new(io::sink())), |earlier| earlier.sink.clone());
        sink.redirect(output);
        let parts = config.policy.rules.iter().flat_map(|rule| &rule.key.0);
        let secrets =
            parts.filter_map(|part| if let Part::Query(name) = part { Some(name.clone()) } else { None }).collect();
        Ok(Some(Self { target, sink, json: config.log.json, secrets }))
    }

    pub fn reopen(&self) -> io::Result<()> {
        open(&self.target).map(|output| self.sink.redirect(output))
    }

    pub fn flush(&self) {
        self.sink.finish();
    }
}

fn open(target: &config::AccessLog) -> io::Result<Box<dyn Write + Send>> {
    let config::AccessLog::File(path) = target else { return Ok(Box::new(io::stdout())) };
    match File::options().create(true).append(true).open(path) {
        Ok(file) => Ok(Box::new(file)),
        Err(error) => {
            Err(io::Error::new(error.kind(), format!("cannot open the access log {}: {error}", path.display())))
        }
    }
}

/// A request's log entry, written when the last clone is dropped. Empty if there is no access log.
#[derive(Clone, Default)]
pub struct Journal(Option<Rc<RefCell<Entry>>>);

struct Entry {
    local: Rc<Local>,
    arrived: Micros,
    decided: Micros,
    client: IpAddr,
    method: Method,
    uri: Uri,
    version: Version,
    host: Option<HeaderValue>,
    referer: Option<HeaderValue>,
    user_agent: Option<HeaderValue>,
    /// Only for JSON.
    method_override: Option<HeaderValue>,
    route: Option<usize>,
    outcome: &'static str,
    /// The rule that the outcome is down to.
    rule: Option<String>,
    /// Only for JSON.
    claims: Vec<LoggedClaim>,
    /// When it left for the app, and when that ended.
    forwarded: Option<(Micros, Micros)>,
    /// The app may have got it, and gave no answer.
    unanswered: bool,
    /// Until there is one, it is nginx's code for a client that left.
    status: u16,
    bytes: u64,
}

#[derive(Serialize)]
struct LoggedClaim {
    rule: String,
    /// What the key is made of.
    by: String,
    key: String,
    cost: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    tier: Option<String>,
    /// The value of the rule's `cost_header`.
    #[serde(skip_serializing_if = "Option::is_none")]
    stated: Option<String>,
    #[serde(skip)]
    cost_header: Option<HeaderName>,
}

impl Journal {
    pub fn begin(local: &Rc<Local>, head: &Parts, client: Client) -> Self {
        Self(local.site.access_log.as_ref().map(|_| {
            let (arrived, value) = (local.site.limiter.shared.clock.now(), |name| head.headers.get(name).cloned());
            Rc::new(RefCell::new(Entry {
                local: local.clone(),
                arrived,
                decided: arrived,
                client: client.address,
                method: head.method.clone(),
                uri: head.uri.clone(),
                version: head.version,
                host: value(header::HOST),
                referer: value(header::REFERER),
                user_agent: value(header::USER_AGENT),
                method_override: METHOD_OVERRIDES
                    .iter()
                    .filter(|_| local.site.config.log.json)
                    .find_map(|name| head.headers.get(*name).cloned()),
                route: None,
                outcome: "undecided",
                rule: None,
                claims: Vec::new(),
                forwarded: None,
                unanswered: false,
                status: 499,
                bytes: 0,
            }))
        }))
    }

    fn note(&self, change: impl FnOnce(&mut Entry)) {
        if let Some(entry) = &self.0 {
            change(&mut entry.borrow_mut());
        }
    }

    pub fn decided(&self, route: usize, claims: &[Claim<'_>], decision: &Decision) {
        self.note(|entry| {
            let with = |wanted| {
                (0..claims.len())
                    .find(|&index| decision.outcome(index, &claims[index]) == Some(wanted))
                    .map(|index| (wanted.name(), Some(index)))
            };
            let (outcome, claim) = match decision.verdict {
                Verdict::Pass { .. } => {
                    with(Outcome::WouldRefuse).or_else(|| with(Outcome::Held)).unwrap_or(("allowed", None))
                }
                Verdict::Refuse(refused) | Verdict::Wait { otherwise: refused, .. } => match refused.cause {
                    Cause::Claim(index) => ("refused", Some(index)),
                    Cause::Ban => ("banned", None),
                    Cause::Unavailable => ("unavailable", None),
                },
            };
            (entry.route, entry.decided, entry.outcome) = (Some(route), decision.time, outcome);
            entry.rule = claim.map(|index| claims[index].enforcer.rule.name.clone());
            if entry.local.site.config.log.json {
                entry.claims = claims.iter().map(LoggedClaim::of).collect();
            }
        });
    }

    pub fn forwarded(&self, departed: Micros, ended: Micros, reply: Reply<'_>) {
        self.note(|entry| {
            entry.forwarded = (!matches!(reply, Reply::Unsent)).then_some((departed, ended));
            entry.unanswered = matches!(reply, Reply::Unanswered);
            let Reply::Answered(status, headers) = reply else { return };
            entry.status = status.as_u16();
            for claim in &mut entry.claims {
                claim.stated =
                    claim.cost_header.as_ref().and_then(|name| Some(headers.get(name)?.to_str().ok()?.into()));
            }
        });
    }

    pub fn answered(&self, status: StatusCode) {
        self.note(|entry| entry.status = status.as_u16());
    }

    pub fn sent(&self, bytes: usize) {
        self.note(|entry| entry.bytes += bytes as u64);
    }
}

impl LoggedClaim {
    fn of(claim: &Claim<'_>) -> Self {
        let rule = &claim.enforcer.rule;
        let cost_header = match rule.budget().map(|budget| &budget.charging) {
            Some(Charging::OnAnswer { header, .. }) => header.clone(),
            _ => None,
        };
        Self {
            rule: rule.name.clone(),
            by: rule.key.to_string(),
            key: claim.key.to_string(),
            cost: claim.cost,
            tier: claim.tier_name().map(Into::into),
            stated: None,
            cost_header,
        }
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        let Site { access_log: Some(log), limiter, .. } = &*self.local.site else { return };
        let (mut line, ended) = (Vec::with_capacity(512), limiter.shared.clock.now());
        // Writing to a vector cannot fail.
        let _ = if log.json { self.write_json(&mut line, log, ended) } else { self.write_text(&mut line, log, ended) };
        line.push(b'\n');
        log.sink.push(&line);
    }
}

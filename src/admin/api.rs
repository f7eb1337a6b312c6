//! What the JSON API does.

use std::{net::IpAddr, sync::atomic::Ordering::Relaxed};

use http::{Method, StatusCode};
use ipnet::IpNet;
use serde::{Serialize, de::DeserializeOwned};

use super::messages::{Ban, BanRequest, Inspection, KeyRequest, KeyStatus, RefusedKey, Reset, RuleStatus, Status};
use crate::{
    algorithm::{SECOND, Span, Timestamp, parse_span},
    limiter::{ActiveRule, Limiter},
    proxy::Shared,
    request::{Client, Key, format_network, parse_address},
    store::StoreError,
};

/// The most refused keys that `status` lists for a rule.
const LISTED: usize = 20;

/// A status, and the cause in words.
pub struct ApiError(pub StatusCode, pub String);

impl From<StoreError> for ApiError {
    fn from(error: StoreError) -> Self {
        let status =
            if error == StoreError::Unavailable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::CONFLICT };
        Self(status, error.to_string())
    }
}

fn bad(cause: impl ToString) -> ApiError {
    ApiError(StatusCode::BAD_REQUEST, cause.to_string())
}

pub(super) async fn call(
    method: &Method,
    path: &str,
    body: &[u8],
    shared: &Shared,
    limiter: &Limiter,
) -> Result<String, ApiError> {
    fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
        serde_json::from_slice(body).map_err(|error| bad(format!("the body is not the JSON that is expected: {error}")))
    }
    fn write(value: impl Serialize) -> Result<String, ApiError> {
        serde_json::to_string(&value).map_err(bad)
    }
    match (method, path) {
        (&Method::GET, "/api/status") => write(status(shared, limiter)),
        (&Method::POST, "/api/inspect") => write(inspect(limiter, &read(body)?).await?),
        (&Method::POST, "/api/reset") => write(reset(limiter, &read(body)?).await?),
        (&Method::POST, "/api/ban") => write(ban(limiter, &read(body)?).await?),
        (&Method::POST, "/api/unban") => write(unban(limiter, &read(body)?).await?),
        (_, "/api/status" | "/api/inspect" | "/api/reset" | "/api/ban" | "/api/unban") => {
            Err(ApiError(StatusCode::METHOD_NOT_ALLOWED, "/api/status takes GET, and the others take POST".into()))
        }
        _ => Err(ApiError(StatusCode::NOT_FOUND, "there is no such path".into())),
    }
}

fn seconds(span: Span) -> u64 {
    span.div_ceil(SECOND)
}

fn status(shared: &Shared, limiter: &Limiter) -> Status {
    let now = limiter.now();
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        connections: shared.connections.open(),
        held: limiter.held(),
        last_reload_successful: shared.reload_ok.load(Relaxed),
        store: limiter.store_status().into(),
        rules: limiter.rules().iter().map(|rule| rule_status(rule, now)).collect(),
        bans: limiter
            .bans()
            .into_iter()
            .map(|(network, span)| Ban { address: format_network(network), seconds: seconds(span) })
            .collect(),
    }
}

fn rule_status(rule: &ActiveRule, now: Timestamp) -> RuleStatus {
    let [allowed, held, refused, would_refuse] = rule.stats.totals();
    let listed = rule.stats.most_refused().into_iter().take(LISTED).map(|(key, refusals)| RefusedKey {
        key: refusals.label,
        fingerprint: key.to_string(),
        refused: refusals.count,
        seconds_ago: (now - refusals.last) / SECOND,
        banned_for: rule.balance(key, None, now).and_then(|balance| balance.banned).map_or(0, seconds),
    });
    RuleStatus {
        name: rule.name().into(),
        description: rule.config.to_string(),
        dry_run: rule.config.dry_run,
        allowed,
        held,
        refused,
        would_refuse,
        keys: rule.table.keys(),
        most_refused: listed.collect(),
    }
}

impl KeyRequest {
    /// The client, if the key is an address, or a network as a label shows it.
    fn client(&self, limiter: &Limiter) -> Option<Client> {
        let text = self.key.trim();
        let address: IpAddr = parse_address(text).or_else(|| Some(text.parse::<IpNet>().ok()?.addr()))?;
        Some(limiter.client_policy().client(address))
    }

    /// Each rule that is asked about, and the keys that could be meant under it.
    fn candidates<'a>(&self, limiter: &'a Limiter) -> Result<Vec<(&'a ActiveRule, Vec<Key>)>, ApiError> {
        if self.key.trim().is_empty() {
            return Err(bad("`key` is empty: give an address, a value or a fingerprint"));
        }
        let asked =
            limiter.rules().iter().filter(|rule| self.rule.as_ref().is_none_or(|name| *name == rule.config.name));
        let all: Vec<_> =
            asked.map(|rule| (&**rule, rule.config.key.candidates(self.key.trim(), self.client(limiter)))).collect();
        if all.is_empty() {
            let names: Vec<_> = limiter.rules().iter().map(|rule| rule.name()).collect();
            return Err(ApiError(
                StatusCode::NOT_FOUND,
                format!("there is no such rule; there are: {}", names.join(", ")),
            ));
        }
        Ok(all)
    }
}

async fn inspect(limiter: &Limiter, request: &KeyRequest) -> Result<Inspection, ApiError> {
    let (client, mut rules) = (request.client(limiter), Vec::new());
    for (rule, keys) in request.candidates(limiter)? {
        let tier = rule.config.budget().and_then(|budget| {
            budget.tier_of_value(request.key.trim().as_bytes()).or_else(|| budget.tier_of_address(client?.address))
        });
        let mut readings = Vec::new();
        for key in keys {
            readings.extend(rule.inspect(key, tier, limiter.now()).await?.map(|balance| (key, balance)));
        }
        // Of the keys that could be meant, it is the one in use. A fresh key is shown only where the
        // rule could have it: a fingerprint, or a value under a rule on hosts, says nothing there.
        let fits = request.key.trim().parse::<Key>().is_err() && rule.config.key.tells_clients_apart();
        let in_use = readings.iter().find(|(_, balance)| balance.remaining < balance.size);
        rules.extend(in_use.or(readings.first().filter(|_| fits)).map(|(key, balance)| {
            let (unit, amount) = rule.config.unit();
            KeyStatus {
                rule: rule.config.name.clone(),
                fingerprint: key.to_string(),
                limit: balance.size / amount,
                remaining: balance.remaining / amount,
                unit: unit.into(),
                more_in: seconds(balance.next),
                full_in: seconds(balance.reset),
                banned_for: balance.banned.map_or(0, seconds),
            }
        }));
    }
    let banned = client.and_then(|client| limiter.ban_on(client.address));
    Ok(Inspection { rules, banned_for: banned.map_or(0, seconds), exempt: client.is_some_and(|client| client.exempt) })
}

async fn reset(limiter: &Limiter, request: &KeyRequest) -> Result<Reset, ApiError> {
    let mut rules = Vec::new();
    for (rule, keys) in request.candidates(limiter)? {
        for key in keys {
            if rule.reset(key).await? {
                rules.push(rule.name().into());
            }
        }
    }
    let unbanned = match request.client(limiter).filter(|_| request.rule.is_none()) {
        Some(client) => limiter.unban(client.network).await?,
        None => false,
    };
    Ok(Reset { rules, unbanned })
}

impl BanRequest {
    /// A range as it is, or all that counts as one client with an address.
    fn network(&self, limiter: &Limiter) -> Result<IpNet, ApiError> {
        let text = self.address.trim();
        let network = parse_address(text)
            .map(|address| limiter.client_policy().client(address).network)
            .or_else(|| text.parse().ok());
        Ok(network
            .ok_or_else(|| bad("`address` is not an address or a range, such as 192.0.2.1 or 192.0.2.0/24"))?
            .trunc())
    }
}

async fn ban(limiter: &Limiter, request: &BanRequest) -> Result<Ban, ApiError> {
    let network = request.network(limiter)?;
    let span = request.span.as_deref().map(parse_span).transpose().map_err(bad)?.filter(|span| !span.is_zero());
    let span = span.ok_or_else(|| bad("`for` says how long the ban lasts, such as \"1h\""))?;
    limiter.ban(network, span).await?;
    Ok(Ban { address: format_network(network), seconds: seconds(span) })
}

async fn unban(limiter: &Limiter, request: &BanRequest) -> Result<Ban, ApiError> {
    let network = request.network(limiter)?;
    let lifted = limiter.unban(network).await?;
    let cause = match limiter.bans().into_iter().find(|(range, _)| range.contains(&network)) {
        Some((range, _)) => {
            format!("{} is still banned as part of {range}: unban that", format_network(network))
        }
        None if lifted => return Ok(Ban { address: format_network(network), seconds: 0 }),
        None => format!("{} has no ban by an operator; `reset` lifts a rule's ban", format_network(network)),
    };
    Err(ApiError(StatusCode::NOT_FOUND, cause))
}

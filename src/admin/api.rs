//! The JSON API, and its types, which the commands share. Times are in seconds.

use std::{net::IpAddr, sync::atomic::Ordering::Relaxed};

use http::{Method, StatusCode};
use ipnet::IpNet;
use serde::{Deserialize, Serialize, de::DeserializeOwned};

use crate::{
    algorithm::{Micros, SECOND, parse_span},
    limiter::{Enforcer, Limiter},
    proxy::{Hub, Site},
    request::{Client, Key, parse_address, spelled},
    store::StoreError,
};

/// The most refused keys that `status` lists for a rule.
const LISTED: usize = 20;

/// A status, and the cause in words.
pub struct Rejection(pub StatusCode, pub String);

impl From<StoreError> for Rejection {
    fn from(error: StoreError) -> Self {
        let status =
            if error == StoreError::Unavailable { StatusCode::SERVICE_UNAVAILABLE } else { StatusCode::CONFLICT };
        Self(status, error.to_string())
    }
}

fn bad(cause: impl ToString) -> Rejection {
    Rejection(StatusCode::BAD_REQUEST, cause.to_string())
}

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub connections: usize,
    pub held: usize,
    /// "memory", "redis" or "redis-down".
    pub store: String,
    /// False if the file has a mistake, so that older rules are in force.
    pub last_reload_successful: bool,
    pub rules: Vec<RuleStatus>,
    pub bans: Vec<Ban>,
}

#[derive(Serialize, Deserialize)]
pub struct RuleStatus {
    pub name: String,
    pub description: String,
    pub dry_run: bool,
    pub allowed: u64,
    pub held: u64,
    pub refused: u64,
    pub would_refuse: u64,
    pub keys: usize,
    pub most_refused: Vec<RefusedKey>,
}

#[derive(Serialize, Deserialize)]
pub struct RefusedKey {
    pub key: String,
    pub fingerprint: String,
    pub refused: u64,
    pub seconds_ago: u64,
    /// Zero if the rule has not banned it.
    pub banned_for: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Ban {
    pub address: String,
    /// Zero once it is lifted.
    pub seconds: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Inspection {
    pub rules: Vec<KeyStatus>,
    /// What is left of an operator's ban on the address.
    pub banned_for: u64,
    pub exempt: bool,
}

#[derive(Serialize, Deserialize)]
pub struct KeyStatus {
    pub rule: String,
    pub fingerprint: String,
    pub limit: u64,
    pub remaining: u64,
    /// "requests", "places" or "milliseconds".
    pub unit: String,
    pub more_in: u64,
    pub full_in: u64,
    pub banned_for: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Reset {
    /// The rules that knew the key.
    pub rules: Vec<String>,
    /// Whether an operator's ban was lifted too.
    pub unbanned: bool,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct KeyRequest {
    pub key: String,
    pub rule: Option<String>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BanRequest {
    pub address: String,
    #[serde(rename = "for")]
    pub span: Option<String>,
}

pub(super) async fn call(
    method: &Method,
    path: &str,
    body: &[u8],
    hub: &Hub,
    site: &Site,
) -> Result<String, Rejection> {
    fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, Rejection> {
        serde_json::from_slice(body).map_err(|error| bad(format!("the body is not the JSON that is expected: {error}")))
    }
    fn write(value: impl Serialize) -> Result<String, Rejection> {
        serde_json::to_string(&value).map_err(bad)
    }
    let (limiter, now) = (&site.limiter, site.limiter.shared.clock.now());
    match (method, path) {
        (&Method::GET, "/api/status") => write(status(hub, limiter, now)),
        (&Method::POST, "/api/inspect") => write(inspect(limiter, &read(body)?, now).await?),
        (&Method::POST, "/api/reset") => write(reset(limiter, &read(body)?, now).await?),
        (&Method::POST, "/api/ban") => write(ban(limiter, &read(body)?, now).await?),
        (&Method::POST, "/api/unban") => write(unban(limiter, &read(body)?, now).await?),
        (_, "/api/status" | "/api/inspect" | "/api/reset" | "/api/ban" | "/api/unban") => {
            Err(Rejection(StatusCode::METHOD_NOT_ALLOWED, "/api/status takes GET, and the others take POST".into()))
        }
        _ => Err(Rejection(StatusCode::NOT_FOUND, "there is no such path".into())),
    }
}

fn seconds(span: Micros) -> u64 {
    span.div_ceil(SECOND)
}

fn status(hub: &Hub, limiter: &Limiter, now: Micros) -> Status {
    let store = &limiter.shared.store;
    let rule = |enforcer: &Enforcer| {
        let [allowed, held, refused, would_refuse] = enforcer.stats.totals();
        let listed = enforcer.stats.most_refused().into_iter().take(LISTED).map(|(key, offender)| RefusedKey {
            key: offender.label,
            fingerprint: key.to_string(),
            refused: offender.count,
            seconds_ago: now.saturating_sub(offender.last) / SECOND,
            banned_for: enforcer.gauge(None).map_or(0, |gauge| seconds(store.balance(gauge, key, now).banned)),
        });
        let (name, description) = (enforcer.rule.name.clone(), enforcer.rule.to_string());
        RuleStatus {
            name,
            description,
            dry_run: enforcer.rule.dry_run,
            allowed,
            held,
            refused,
            would_refuse,
            keys: enforcer.table.keys(),
            most_refused: listed.collect(),
        }
    };
    Status {
        version: env!("CARGO_PKG_VERSION").into(),
        connections: hub.census.open(),
        held: limiter.shared.held(),
        last_reload_successful: hub.reload_ok.load(Relaxed),
        store: match (store.is_shared(), store.health().0) {
            (false, _) => "memory",
            (true, true) => "redis",
            (true, false) => "redis-down",
        }
        .into(),
        rules: limiter.rules.iter().map(|enforcer| rule(enforcer)).collect(),
        bans: store
            .bans(now)
            .into_iter()
            .map(|(network, span)| Ban { address: spelled(network), seconds: seconds(span) })
            .collect(),
    }
}

impl KeyRequest {
    /// The client, if the key is an address, or a network as a label shows it.
    fn client(&self, limiter: &Limiter) -> Option<Client> {
        let text = self.key.trim();
        let address: IpAddr = parse_address(text).or_else(|| Some(text.parse::<IpNet>().ok()?.addr()))?;
        Some(limiter.client.client(address))
    }

    /// Each rule that is asked about, and the keys that could be meant under it.
    fn candidates<'a>(&self, limiter: &'a Limiter) -> Result<Vec<(&'a Enforcer, Vec<Key>)>, Rejection> {
        if self.key.trim().is_empty() {
            return Err(bad("`key` is empty: give an address, a value or a fingerprint"));
        }
        let asked =
            limiter.rules.iter().filter(|enforcer| self.rule.as_ref().is_none_or(|name| *name == enforcer.rule.name));
        let all: Vec<_> = asked
            .map(|enforcer| (&**enforcer, enforcer.rule.key.candidates(self.key.trim(), self.client(limiter))))
            .collect();
        if all.is_empty() {
            let names: Vec<_> = limiter.rules.iter().map(|enforcer| enforcer.rule.name.as_str()).collect();
            return Err(Rejection(
                StatusCode::NOT_FOUND,
                format!("there is no such rule; there are: {}", names.join(", ")),
            ));
        }
        Ok(all)
    }
}

async fn inspect(limiter: &Limiter, request: &KeyRequest, now: Micros) -> Result<Inspection, Rejection> {
    let (client, mut rules) = (request.client(limiter), Vec::new());
    for (enforcer, keys) in request.candidates(limiter)? {
        let tier = enforcer.rule.budget().and_then(|budget| {
            budget.tier_of_value(request.key.trim().as_bytes()).or_else(|| budget.tier_of_address(client?.address))
        });
        let mut readings = Vec::new();
        for key in keys {
            readings.extend(enforcer.inspect(key, tier, now).await?.map(|balance| (key, balance)));
        }
        // Of the keys that could be meant, it is the one in use. A fresh key is shown only where the
        // rule could have it: a fingerprint, or a value under a rule on hosts, says nothing there.
        let fits = request.key.trim().parse::<Key>().is_err() && enforcer.rule.key.tells_clients_apart();
        let in_use = readings.iter().find(|(_, balance)| balance.remaining < balance.size);
        rules.extend(in_use.or(readings.first().filter(|_| fits)).map(|(key, balance)| {
            let (unit, amount) = enforcer.rule.unit();
            KeyStatus {
                rule: enforcer.rule.name.clone(),
                fingerprint: key.to_string(),
                limit: balance.size / amount,
                remaining: balance.remaining / amount,
                unit: unit.into(),
                more_in: seconds(balance.next),
                full_in: seconds(balance.reset),
                banned_for: seconds(balance.banned),
            }
        }));
    }
    let banned = client.and_then(|client| limiter.shared.store.ban_on(client.address, now));
    Ok(Inspection { rules, banned_for: banned.map_or(0, seconds), exempt: client.is_some_and(|client| client.exempt) })
}

async fn reset(limiter: &Limiter, request: &KeyRequest, now: Micros) -> Result<Reset, Rejection> {
    let mut rules = Vec::new();
    for (enforcer, keys) in request.candidates(limiter)? {
        for key in keys {
            rules.extend(enforcer.reset(key).await?.then(|| enforcer.rule.name.clone()));
        }
    }
    let unbanned = match request.client(limiter).filter(|_| request.rule.is_none()) {
        Some(client) => limiter.shared.store.ban(client.network, 0, now).await?,
        None => false,
    };
    Ok(Reset { rules, unbanned })
}

impl BanRequest {
    /// A range as it is, or all that counts as one client with an address.
    fn network(&self, limiter: &Limiter) -> Result<IpNet, Rejection> {
        let text = self.address.trim();
        let network =
            parse_address(text).map(|address| limiter.client.client(address).network).or_else(|| text.parse().ok());
        Ok(network
            .ok_or_else(|| bad("`address` is not an address or a range, such as 192.0.2.1 or 192.0.2.0/24"))?
            .trunc())
    }
}

async fn ban(limiter: &Limiter, request: &BanRequest, now: Micros) -> Result<Ban, Rejection> {
    let network = request.network(limiter)?;
    let span = request.span.as_deref().map(parse_span).transpose().map_err(bad)?.filter(|&span| span > 0);
    let span = span.ok_or_else(|| bad("`for` says how long the ban lasts, such as \"1h\""))?;
    limiter.shared.store.ban(network, span, now).await?;
    Ok(Ban { address: spelled(network), seconds: seconds(span) })
}

async fn unban(limiter: &Limiter, request: &BanRequest, now: Micros) -> Result<Ban, Rejection> {
    let (network, store) = (request.network(limiter)?, &limiter.shared.store);
    let lifted = store.ban(network, 0, now).await?;
    let cause = match store.bans(now).into_iter().find(|(range, _)| range.contains(&network)) {
        Some((range, _)) => {
            format!("{} is still banned as part of {range}: unban that", spelled(network))
        }
        None if lifted => return Ok(Ban { address: spelled(network), seconds: 0 }),
        None => format!("{} has no ban by an operator; `reset` lifts a rule's ban", spelled(network)),
    };
    Err(Rejection(StatusCode::NOT_FOUND, cause))
}

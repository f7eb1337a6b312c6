//! What the JSON API does.

use std::net::IpAddr;

use http::{Method, StatusCode};
use ipnet::IpNet;
use serde::{Serialize, de::DeserializeOwned};

use super::{
    messages::{Ban, BanRequest, Inspection, KeyRequest, KeyStatus, Reset},
    status::{seconds, status},
};
use crate::{
    algorithm::parse_span,
    limiter::{ActiveChallenge, ActiveRule, Limiter, PASSES},
    proxy::{Generation, Shared},
    request::{Client, Key, format_network, parse_address},
    store::{Balance, StoreError},
};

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
    generation: &Generation,
) -> Result<String, ApiError> {
    fn read<T: DeserializeOwned>(body: &[u8]) -> Result<T, ApiError> {
        serde_json::from_slice(body).map_err(|error| bad(format!("the body is not the JSON that is expected: {error}")))
    }
    fn write(value: impl Serialize) -> Result<String, ApiError> {
        serde_json::to_string(&value).map_err(bad)
    }
    let limiter = &*generation.limiter;
    match (method, path) {
        (&Method::GET, "/api/status") => write(status(shared, generation)),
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

impl KeyRequest {
    /// The client, if the key is an address, or a network as a label shows it.
    fn client(&self, limiter: &Limiter) -> Option<Client> {
        let text = self.key.trim();
        let address: IpAddr = parse_address(text).or_else(|| Some(text.parse::<IpNet>().ok()?.addr()))?;
        Some(limiter.client_policy().client(address))
    }

    /// Present if the key is an address, and the passes that it has got are asked about.
    fn passes<'a>(&self, limiter: &'a Limiter) -> Option<(&'a ActiveChallenge, Client)> {
        limiter.challenge().zip(self.client(limiter)).filter(|_| self.rule.as_ref().is_none_or(|name| name == PASSES))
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
        if all.is_empty() && self.rule.is_some() && self.passes(limiter).is_none() {
            let names: Vec<_> = limiter.rules().iter().map(|rule| rule.name()).collect();
            return Err(ApiError(
                StatusCode::NOT_FOUND,
                format!("there is no such rule; there are: {}", names.join(", ")),
            ));
        }
        Ok(all)
    }
}

/// `amount` is how many tokens make one `unit`.
fn key_status(rule: &str, key: Key, balance: Balance, (unit, amount): (&str, u64)) -> KeyStatus {
    KeyStatus {
        rule: rule.into(),
        fingerprint: key.to_string(),
        limit: balance.size / amount,
        remaining: balance.remaining / amount,
        unit: unit.into(),
        more_in: seconds(balance.next),
        full_in: seconds(balance.reset),
        banned_for: balance.banned.map_or(0, seconds),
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
        if let Some(&(key, balance)) = in_use.or(readings.first().filter(|_| fits)) {
            rules.push(key_status(rule.name(), key, balance, rule.config.unit()));
        }
    }
    if let Some((challenge, client)) = request.passes(limiter) {
        let (key, balance) = challenge.inspect(client).await?;
        rules.push(key_status(PASSES, key, balance, ("passes", 1)));
    }
    let ban = client.and_then(|client| limiter.ban_on(client, limiter.now()));
    Ok(Inspection {
        rules,
        banned_for: ban.map_or(0, |ban| seconds(ban.remaining)),
        banned_by: ban.and_then(|ban| ban.rule).map(|index| limiter.rules()[index].name().into()),
        exempt: client.is_some_and(|client| client.exempt),
    })
}

async fn reset(limiter: &Limiter, request: &KeyRequest) -> Result<Reset, ApiError> {
    let mut rules = Vec::<String>::new();
    for (rule, keys) in request.candidates(limiter)? {
        for key in keys {
            if rule.reset(key).await? {
                rules.push(rule.name().into());
            }
        }
    }
    if let Some(client) = request.client(limiter) {
        for name in limiter.lift_site_bans(client.network, request.rule.as_deref()) {
            if !rules.iter().any(|known| known == name) {
                rules.push(name.into());
            }
        }
    }
    if let Some((challenge, client)) = request.passes(limiter)
        && challenge.reset(client).await?
    {
        rules.push(PASSES.into());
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
    let by_rules = limiter.lift_site_bans(network, None);
    // Rules' bans are lifted even while Redis is down, and that is then no failure.
    let is_done = !by_rules.is_empty() && limiter.bans().iter().all(|&(banned, _)| banned != network);
    let lifted = is_done || limiter.unban(network).await?;
    let cause = match limiter.bans().into_iter().find(|(range, _)| range.contains(&network)) {
        Some((range, _)) => {
            format!("{} is still banned as part of {range}: unban that", format_network(network))
        }
        None if lifted => return Ok(Ban { address: format_network(network), seconds: 0 }),
        None => format!(
            "{} has no ban by an operator or from the whole site; `reset` lifts a rule's own ban",
            format_network(network)
        ),
    };
    Err(ApiError(StatusCode::NOT_FOUND, cause))
}

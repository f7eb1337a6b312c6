//! The bodies of the API's requests and responses, which the commands share. Times are in seconds.

use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub connections: usize,
    pub held: usize,
    /// "memory", "file", "redis" or "redis-down".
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

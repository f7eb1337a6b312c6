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
    /// What is wrong now, each in a sentence or two.
    #[serde(default)]
    pub problems: Vec<String>,
    #[serde(default)]
    pub routes: Vec<RouteStatus>,
    pub rules: Vec<RuleStatus>,
    /// By operators.
    pub bans: Vec<Ban>,
}

#[derive(Serialize, Deserialize)]
pub struct RouteStatus {
    pub name: String,
    /// `None` unless it is overloaded.
    pub overloaded_for: Option<u64>,
    /// `None` unless it is paused, by `obey_retry_after`.
    #[serde(default)]
    pub paused_for: Option<u64>,
    /// Requests that the app has not yet answered.
    pub in_flight: u64,
    /// The app's 5xx and failures to answer, since the start.
    pub errors: u64,
    pub recent: Recent,
    /// `None` without a `concurrency`.
    pub queue: Option<Queue>,
    pub costly_paths: Vec<Share>,
    pub costly_parameters: Vec<Share>,
}

/// Sums over the last ten seconds.
#[derive(Serialize, Deserialize)]
pub struct Recent {
    /// That were sent to the app.
    pub requests: u64,
    pub errors: u64,
    pub shed: u64,
    pub challenged: u64,
    /// The mean time to the app's response head. `None` if it gave none.
    pub latency: Option<f64>,
}

#[derive(Serialize, Deserialize)]
pub struct Queue {
    pub places: usize,
    /// Whether `auto` chose that number.
    pub auto: bool,
    pub places_in_use: usize,
    pub waiting: usize,
    pub regulars: usize,
    pub classes: Vec<ClassStatus>,
}

#[derive(Serialize, Deserialize)]
pub struct ClassStatus {
    pub name: String,
    pub places_in_use: usize,
    pub waiting: usize,
    /// Since the start, as is `challenged`.
    pub shed: u64,
    pub challenged: u64,
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub name: String,
    /// Of the app's time in about the last minute.
    pub percent: u8,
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
    /// How many addresses it has banned from the whole site.
    #[serde(default)]
    pub site_ban_count: usize,
    /// The newest of them.
    #[serde(default)]
    pub site_bans: Vec<Ban>,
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
    /// What is left of the address's ban from the whole site.
    pub banned_for: u64,
    /// The rule that made that ban, unless an operator did.
    pub banned_by: Option<String>,
    pub exempt: bool,
}

#[derive(Serialize, Deserialize)]
pub struct KeyStatus {
    pub rule: String,
    pub fingerprint: String,
    pub limit: u64,
    pub remaining: u64,
    /// "requests", "places", "passes" or "milliseconds".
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

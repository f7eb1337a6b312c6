//! Counting what a replay decided. Memory grows with the clients, never with the lines.

use std::collections::BTreeMap;

use foldhash::HashMap;
use http::header;
use ipnet::IpNet;
use serde::Serialize;

use super::{inputs::Counts, logged::LoggedRequest, needs::Needs};
use crate::{
    algorithm::{MINUTE, SECOND, Span, Timestamp},
    config::{Budget, Kind},
    limiter::{Decision, Limiter, Outcome, Stage},
    metrics::Frequent,
    request::{Client, Facts, format_network, is_private, printable},
};

const CLIENTS_LISTED: usize = 10;
const DETAILS_LISTED: usize = 3;

/// The timeline takes the first of these widths that gives it at most so many intervals.
const WIDTH_MINUTES: [u64; 10] =
    [1, 5, 15, 60, 3 * 60, 6 * 60, DAY_MINUTES, 7 * DAY_MINUTES, 28 * DAY_MINUTES, 364 * DAY_MINUTES];
const DAY_MINUTES: u64 = 24 * 60;
const MAX_INTERVALS: u64 = 32;

/// Lines from private addresses are mentioned from this share of all, in percent.
const MANY: u64 = 10;

#[derive(Serialize)]
pub struct Summary {
    pub lines: u64,
    pub skipped: u64,
    pub refused: u64,
    pub rules: BTreeMap<String, RuleSummary>,
    /// Requests from a trusted proxy, with no client behind it.
    pub without_client: u64,
    /// Requests from private addresses that are not trusted.
    pub from_private: u64,
    pub notes: Vec<String>,
    pub most_refused: Vec<ClientSummary>,
    pub timeline_seconds: u64,
    pub timeline: Vec<Interval>,
}

/// The counts are `None` if the log cannot decide the rule at all. A dry run's are what it would do.
#[derive(Serialize)]
pub struct RuleSummary {
    pub matched: Option<u64>,
    pub held: Option<u64>,
    pub refused: Option<u64>,
    pub clients: Option<u64>,
    pub clients_held: Option<u64>,
    pub clients_refused: Option<u64>,
    pub undecided: Option<String>,
    pub undecided_lines: u64,
    /// Clients that were never refused, by the fifth of the limit that their peak lay in.
    pub nearness: [u64; 5],
}

#[derive(Serialize)]
pub struct ClientSummary {
    pub client: String,
    pub requests: u64,
    pub refused: u64,
    pub paths: Vec<String>,
    pub user_agents: Vec<String>,
}

#[derive(Clone, Copy, Default, Serialize)]
pub struct Interval {
    /// In seconds since 1970.
    pub start: u64,
    pub requests: u64,
    pub refused: u64,
}

#[derive(Default)]
pub(super) struct Tally {
    pub rules: Vec<RuleTally>,
    clients: HashMap<IpNet, ClientTally>,
    /// By minute.
    minutes: BTreeMap<u64, Interval>,
    decided: u64,
    coarse: u64,
    without_client: u64,
    from_private: u64,
}

#[derive(Default)]
pub(super) struct RuleTally {
    /// Penstock was running this rule, so a line of its log without a claim did not match.
    pub has_logged_claims: bool,
    /// Why the rule would be undecided, until a line shows the Referer or User-Agent that it needs.
    pub never_shown: Option<String>,
    matched: u64,
    held: u64,
    refused: u64,
    clients: HashMap<IpNet, Closeness>,
    why_undecided: Option<String>,
    /// In other logs, and in Penstock's.
    undecided: [u64; 2],
}

#[derive(Default)]
struct Closeness {
    /// The most of the limit that was ever spent, in percent.
    peak: u8,
    held: bool,
    refused: bool,
}

#[derive(Default)]
struct ClientTally {
    requests: u64,
    refused: u64,
    /// The paths and user agents of its refused requests.
    details: Option<Box<[Details; 2]>>,
}

type Details = Frequent<String, u64, 8>;

impl RuleTally {
    pub fn note_undecided(&mut self, why: &str, in_own_log: bool) {
        self.why_undecided.get_or_insert_with(|| why.into());
        self.undecided[usize::from(in_own_log)] += 1;
    }

    fn summarise(self, decided: u64) -> RuleSummary {
        let lacking = self.undecided[0] + if self.has_logged_claims { 0 } else { self.undecided[1] };
        let undecided_lines = if self.never_shown.is_some() { decided.max(1) } else { lacking };
        let known =
            |count: u64| (undecided_lines == 0 || (undecided_lines < decided && self.matched > 0)).then_some(count);
        let clients =
            |test: fn(&Closeness) -> bool| known(self.clients.values().filter(|client| test(client)).count() as u64);
        let mut nearness = [0; 5];
        for client in self.clients.values().filter(|client| !client.refused && client.peak > 0) {
            nearness[usize::from(client.peak - 1) / 20] += 1;
        }
        RuleSummary {
            matched: known(self.matched),
            held: known(self.held),
            refused: known(self.refused),
            clients: clients(|_| true),
            clients_held: clients(|client| client.held),
            clients_refused: clients(|client| client.refused),
            undecided: self.why_undecided.clone().or(self.never_shown.clone()).filter(|_| undecided_lines > 0),
            undecided_lines,
            nearness,
        }
    }
}

impl Tally {
    pub fn new(needs: &[Needs]) -> Self {
        let rules = needs.iter().map(|needs| RuleTally { never_shown: needs.may_be_dropped(), ..RuleTally::default() });
        Self { rules: rules.collect(), ..Self::default() }
    }

    /// Notes what a line says about the log itself.
    pub fn note_line(&mut self, line: &LoggedRequest, limiter: &Limiter) {
        let client = limiter.identify(line.peer, &line.headers);
        let trusted = limiter.client_policy().trusted_proxies.contains(client.address);
        self.without_client += u64::from(trusted);
        self.from_private += u64::from(!trusted && !client.exempt && is_private(client.address));
        self.coarse += u64::from(line.coarse);
    }

    pub fn note_decision(
        &mut self,
        facts: &Facts<'_>,
        client: Client,
        stage: Stage<'_>,
        decision: &Decision<'_, '_>,
        limiter: &Limiter,
    ) {
        for claim in decision.rules() {
            let held = claim.outcome == Some(Outcome::Held);
            let refused = claim.outcome.is_some_and(Outcome::is_refusal);
            let rule = &mut self.rules[claim.index];
            rule.matched += 1;
            rule.held += u64::from(held);
            rule.refused += u64::from(refused);
            let own = rule.clients.entry(client.network).or_default();
            own.held |= held;
            own.refused |= refused;
            if let Some(balance) = limiter.rules()[claim.index].balance(claim.key, claim.tier, decision.time) {
                own.peak = own.peak.max(((balance.size - balance.remaining) * 100).div_ceil(balance.size) as u8);
            }
        }
        if let Stage::Arrival = stage {
            self.note_request(client, decision.time);
        }
        if let Outcome::Refused | Outcome::Challenged | Outcome::Banned = decision.outcome {
            self.note_refusal(facts, client, decision.time);
        }
    }

    /// Notes a request that a rule cannot key, and so turns away with 400.
    pub fn note_bad_key(&mut self, facts: &Facts<'_>, client: Client, rule: usize, now: Timestamp) {
        let rule = &mut self.rules[rule];
        rule.matched += 1;
        rule.refused += 1;
        rule.clients.entry(client.network).or_default().refused = true;
        self.note_request(client, now);
        self.note_refusal(facts, client, now);
    }

    fn note_request(&mut self, client: Client, now: Timestamp) {
        self.decided += 1;
        self.clients.entry(client.network).or_default().requests += 1;
        self.minutes.entry(now.since_epoch() / MINUTE).or_default().requests += 1;
    }

    fn note_refusal(&mut self, facts: &Facts<'_>, client: Client, now: Timestamp) {
        let own = self.clients.entry(client.network).or_default();
        own.refused += 1;
        self.minutes.entry(now.since_epoch() / MINUTE).or_default().refused += 1;
        let agent =
            facts.headers.get(header::USER_AGENT).map_or("(no user agent)".into(), |agent| printable(agent.as_bytes()));
        let path = format!("{} {}", facts.method, printable(facts.uri.path().as_bytes()));
        for (details, text) in own.details.get_or_insert_default().iter_mut().zip([path, agent]) {
            details.note(text, || 0).into_iter().for_each(|count| *count += 1);
        }
    }

    pub fn summarise(self, limiter: &Limiter, counts: Counts) -> Summary {
        let (notes, (width, timeline)) = (self.notes(limiter, counts), self.timeline());
        let mut clients: Vec<_> = self.clients.iter().filter(|(_, client)| client.refused > 0).collect();
        clients.sort_by_key(|(network, client)| (std::cmp::Reverse(client.refused), **network));
        let most_refused = clients.into_iter().take(CLIENTS_LISTED).map(|(network, client)| {
            let [paths, user_agents] =
                client.details.as_ref().map(|details| details.each_ref().map(commonest)).unwrap_or_default();
            ClientSummary {
                client: format_network(*network),
                requests: client.requests,
                refused: client.refused,
                paths,
                user_agents,
            }
        });
        let names = limiter.rules().iter().map(|rule| rule.name().to_owned());
        Summary {
            lines: counts.lines,
            skipped: counts.skipped,
            refused: timeline.iter().map(|interval| interval.refused).sum(),
            most_refused: most_refused.collect(),
            rules: names.zip(self.rules.into_iter().map(|rule| rule.summarise(self.decided))).collect(),
            without_client: self.without_client,
            from_private: self.from_private,
            notes,
            timeline_seconds: width / SECOND,
            timeline,
        }
    }

    /// The width of an interval, and the intervals.
    fn timeline(&self) -> (Span, Vec<Interval>) {
        let first = self.minutes.keys().next().copied().unwrap_or(0);
        let last = self.minutes.keys().next_back().copied().unwrap_or(0);
        let [narrower @ .., widest] = WIDTH_MINUTES;
        let width = narrower.into_iter().find(|width| last / width - first / width < MAX_INTERVALS).unwrap_or(widest);
        let mut intervals: Vec<_> = (first / width..=last / width)
            .map(|interval| Interval { start: interval * width * MINUTE / SECOND, ..Interval::default() })
            .collect();
        for (minute, counts) in &self.minutes {
            let interval = &mut intervals[(minute / width - first / width) as usize];
            interval.requests += counts.requests;
            interval.refused += counts.refused;
        }
        (width * MINUTE, intervals)
    }

    fn notes(&self, limiter: &Limiter, counts: Counts) -> Vec<String> {
        let finer_than_a_second = limiter.rules().iter().map(|rule| &rule.config).filter(|rule| {
            let fine = |budget: &Budget| {
                budget.allowance.rate.period < SECOND
                    || budget.allowance.meter.size() * budget.allowance.rate.period / SECOND
                        < budget.allowance.rate.count
            };
            rule.budget().map_or(matches!(rule.kind, Kind::Places { .. }), fine)
        });
        let fine: Vec<_> = finer_than_a_second.map(|rule| rule.name.as_str()).collect();
        let challenging = limiter.rules().iter().filter(|rule| rule.config.challenge);
        let challenging: Vec<_> = challenging.map(|rule| rule.name()).collect();
        let notes = [
            (
                !challenging.is_empty(),
                format!(
                    "A log does not show who would get a pass, so nobody has one here. Browsers that these rules refuse \
                     would get the check page: {}.",
                    challenging.join(", ")
                ),
            ),
            (limiter.has_queues(), "Only rules are replayed, and not an upstream's queue.".into()),
            (
                limiter.rules().iter().any(|rule| matches!(rule.config.kind, Kind::Bandwidth(_))),
                "`bandwidth` refuses nothing, and how it would slow transfers is not replayed.".into(),
            ),
            (limiter.has_pauses(), "The pauses of `obey_retry_after` are not replayed.".into()),
            (
                self.without_client > 0,
                format!(
                    "{} lines come from a trusted proxy and name no client. Each proxy counts as one client, so figures by address \
                 are wrong for them. Log X-Forwarded-For.",
                    self.without_client
                ),
            ),
            (
                self.from_private * 100 >= MANY * self.decided.max(1),
                format!(
                    "{} lines come from private addresses. If those are proxies, figures by address are wrong: trust them, and log \
                 X-Forwarded-For.",
                    self.from_private
                ),
            ),
            (
                self.coarse * 2 > self.decided && !fine.is_empty(),
                format!(
                    "Times are whole seconds, so each second's requests are replayed at once. Rules finer than a second can refuse and \
                 hold more or less here than they would: {}.",
                    fine.join(", ")
                ),
            ),
            (counts.cut > 0, format!("{} of the gzip files end early, and were read as far as they go.", counts.cut)),
            (
                counts.late > 0,
                format!(
                    "{} lines are over a minute out of order, and are replayed late. Give rotated files as separate arguments.",
                    counts.late
                ),
            ),
        ];
        notes.into_iter().filter_map(|(applies, note)| applies.then_some(note)).collect()
    }
}

fn commonest(details: &Details) -> Vec<String> {
    let mut all: Vec<_> = details.iter().collect();
    all.sort_by_key(|&(text, count)| (std::cmp::Reverse(count), text));
    all.into_iter().take(DETAILS_LISTED).map(|(text, _)| text.clone()).collect()
}

//! Counting what a replay decided. Memory grows with the clients, never with the lines.

use std::collections::BTreeMap;

use foldhash::HashMap;
use http::header;
use ipnet::IpNet;
use serde::Serialize;

use super::{inputs::Counts, line::Line, needs::Needs};
use crate::{
    algorithm::{DAY, HOUR, MINUTE, Micros, SECOND},
    config::{Budget, Kind},
    limiter::{Claim, Decision, Limiter, Outcome, Verdict},
    metrics::Frequent,
    request::{Client, View, is_private, printable, spelled},
};

const CLIENTS_LISTED: usize = 10;
const DETAILS_LISTED: usize = 3;

/// The timeline takes the first of these widths that gives it at most so many slots.
const WIDTHS: [Micros; 10] =
    [MINUTE, 5 * MINUTE, 15 * MINUTE, HOUR, 3 * HOUR, 6 * HOUR, DAY, 7 * DAY, 28 * DAY, 364 * DAY];
const MAX_SLOTS: u64 = 32;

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
    pub timeline: Vec<Slot>,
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
pub struct Slot {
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
    minutes: BTreeMap<u64, Slot>,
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
    pub fn note_line(&mut self, line: &Line, limiter: &Limiter) {
        let client = limiter.client.identify(line.peer, &line.headers);
        let trusted = limiter.client.trusted_proxies.contains(client.address);
        self.without_client += u64::from(trusted);
        self.from_private += u64::from(!trusted && !client.exempt && is_private(client.address));
        self.coarse += u64::from(line.coarse);
    }

    /// `claims` has each claim's rule, by index.
    pub fn note_decision<'a, 'b: 'a>(
        &mut self,
        view: &View<'_>,
        claims: impl Iterator<Item = (usize, &'a Claim<'b>)>,
        decision: &Decision,
        waited: bool,
        limiter: &Limiter,
    ) {
        let Some(client) = view.client else { return };
        for (index, (rule, claim)) in claims.enumerate() {
            let (rule, outcome) = (&mut self.rules[rule], decision.outcome(index, claim));
            let refused = matches!(outcome, Some(Outcome::Refused | Outcome::WouldRefuse));
            let held = outcome == Some(Outcome::Held)
                || (waited && outcome == Some(Outcome::Allowed) && claim.enforcer.in_flight(claim.key) > 0);
            (rule.matched, rule.held, rule.refused) =
                (rule.matched + 1, rule.held + u64::from(held), rule.refused + u64::from(refused));
            let spent = claim.enforcer.gauge(claim.tier).map_or(0, |gauge| {
                let balance = limiter.shared.store.balance(gauge, claim.key, decision.time);
                ((balance.size - balance.remaining) * 100).div_ceil(balance.size) as u8
            });
            let own = rule.clients.entry(client.network).or_default();
            *own = Closeness { peak: own.peak.max(spent), held: own.held || held, refused: own.refused || refused };
        }
        self.note_request(view, client, !matches!(decision.verdict, Verdict::Pass { .. }), decision.time);
    }

    /// Notes a request that a rule cannot key, and so turns away with 400.
    pub fn note_bad_key(&mut self, view: &View<'_>, client: Client, rule: usize, now: Micros) {
        let rule = &mut self.rules[rule];
        (rule.matched, rule.refused) = (rule.matched + 1, rule.refused + 1);
        rule.clients.entry(client.network).or_default().refused = true;
        self.note_request(view, client, true, now);
    }

    fn note_request(&mut self, view: &View<'_>, client: Client, refused: bool, now: Micros) {
        let (own, slot) =
            (self.clients.entry(client.network).or_default(), self.minutes.entry(now / MINUTE).or_default());
        (self.decided, own.requests, slot.requests) = (self.decided + 1, own.requests + 1, slot.requests + 1);
        if refused {
            (own.refused, slot.refused) = (own.refused + 1, slot.refused + 1);
            let agent = view
                .headers
                .get(header::USER_AGENT)
                .map_or("(no user agent)".into(), |agent| printable(agent.as_bytes()));
            let path = format!("{} {}", view.method, printable(view.uri.path().as_bytes()));
            for (details, text) in own.details.get_or_insert_default().iter_mut().zip([path, agent]) {
                details.note(text, || 0).into_iter().for_each(|count| *count += 1);
            }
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
                client: spelled(*network),
                requests: client.requests,
                refused: client.refused,
                paths,
                user_agents,
            }
        });
        let names = limiter.rules.iter().map(|enforcer| enforcer.rule.name.clone());
        Summary {
            lines: counts.lines,
            skipped: counts.skipped,
            refused: timeline.iter().map(|slot| slot.refused).sum(),
            most_refused: most_refused.collect(),
            rules: names.zip(self.rules.into_iter().map(|rule| rule.summarise(self.decided))).collect(),
            without_client: self.without_client,
            from_private: self.from_private,
            notes,
            timeline_seconds: width / SECOND,
            timeline,
        }
    }

    fn timeline(&self) -> (Micros, Vec<Slot>) {
        let time = |entry: Option<(&u64, _)>| entry.map_or(0, |(minute, _)| minute * MINUTE);
        let (first, last) = (time(self.minutes.first_key_value()), time(self.minutes.last_key_value()));
        let width = WIDTHS
            .into_iter()
            .find(|width| last / width - first / width < MAX_SLOTS)
            .unwrap_or(WIDTHS[WIDTHS.len() - 1]);
        let mut slots: Vec<_> = (first / width..=last / width)
            .map(|slot| Slot { start: slot * width / SECOND, ..Slot::default() })
            .collect();
        for (minute, counts) in &self.minutes {
            let slot = &mut slots[(minute * MINUTE / width - first / width) as usize];
            (slot.requests, slot.refused) = (slot.requests + counts.requests, slot.refused + counts.refused);
        }
        (width, slots)
    }

    fn notes(&self, limiter: &Limiter, counts: Counts) -> Vec<String> {
        let finer_than_a_second = limiter.rules.iter().map(|enforcer| &enforcer.rule).filter(|rule| {
            let fine = |budget: &Budget| {
                budget.allowance.rate.period < SECOND
                    || budget.allowance.meter.size() * budget.allowance.rate.period / SECOND
                        < budget.allowance.rate.count
            };
            rule.budget().map_or(rule.kind != Kind::Deny, fine)
        });
        let fine: Vec<_> = finer_than_a_second.map(|rule| rule.name.as_str()).collect();
        let notes = [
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

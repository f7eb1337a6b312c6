//! `[rule.NAME]`.

use http::HeaderName;

use super::{
    APP_TIME_TOKEN, Budget, Charging, CostSource, Refusal, bandwidth, databases, fields, limit,
    matcher::{self, RouteNames},
    node::{Node, Section},
    refusal,
};
use crate::{
    algorithm::{Bandwidth, MILLISECOND, Span},
    request::{Facts, KeyPart, KeySpec, Matcher, Needs, OnMissingKey, Quantifier},
};

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    pub name: String,
    /// Empty for every request.
    pub matches: Vec<Matcher>,
    pub excepts: Vec<Matcher>,
    pub key: KeySpec,
    pub on_missing_key: OnMissingKey,
    pub kind: Kind,
    /// Whether it refuses browsers with the check page, and counts those with a pass apart.
    pub challenge: bool,
    /// How long an address that it refuses is banned from the whole site.
    pub site_ban: Option<Span>,
    pub dry_run: bool,
    pub refusal: Refusal,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Kind {
    /// `limit` or `app_time`.
    Budget(Box<Budget>),
    /// `concurrency`.
    Places {
        count: u64,
        max_wait: Span,
    },
    Bandwidth(Bandwidth),
    Deny,
}

impl Rule {
    pub fn budget(&self) -> Option<&Budget> {
        if let Kind::Budget(budget) = &self.kind { Some(budget) } else { None }
    }

    /// Whether a request takes a place or a reservation, which blocks others while it is in flight.
    pub fn counts_requests_in_flight(&self) -> bool {
        match &self.kind {
            Kind::Places { .. } => true,
            Kind::Budget(budget) => !budget.is_charged_on_arrival(),
            Kind::Bandwidth(_) | Kind::Deny => false,
        }
    }

    /// Whether a key that runs out is banned on this rule.
    pub fn bans_keys(&self) -> bool {
        self.budget().is_some_and(|budget| budget.ban_for.is_some())
    }

    pub fn tier_name(&self, tier: Option<usize>) -> Option<&str> {
        Some(&self.budget()?.tiers[tier?].name)
    }

    /// The header in which the app's answer may state the cost.
    pub fn cost_header(&self) -> Option<&HeaderName> {
        if let CostSource::Header(name) = self.cost_source()? { Some(name) } else { None }
    }

    pub fn cost_source(&self) -> Option<&CostSource> {
        self.budget()?.cost_source()
    }

    pub fn counts_app_time(&self) -> bool {
        self.budget().is_some_and(|budget| budget.charging == Charging::AppTime)
    }

    /// Whether `match` holds for some reading of the request.
    pub fn matches(&self, facts: &Facts<'_>) -> bool {
        self.matches.is_empty() || self.matches.iter().any(|matcher| matcher.mismatch(facts, Quantifier::Any).is_none())
    }

    /// Whether `except` holds for every reading of the request.
    pub fn excepts(&self, facts: &Facts<'_>) -> bool {
        self.excepts.iter().any(|matcher| matcher.mismatch(facts, Quantifier::All).is_none())
    }

    /// What operators see the rule's amounts in, and how many tokens make one of that.
    pub fn unit(&self) -> (&'static str, u64) {
        match self.budget().map(|budget| &budget.charging) {
            None => ("places", 1),
            Some(Charging::AppTime) => ("milliseconds", MILLISECOND / APP_TIME_TOKEN),
            Some(Charging::OnAnswer { source: Some(CostSource::Fields(_)), .. }) => ("tokens", 1),
            Some(_) => ("requests", 1),
        }
    }

    pub fn needs(&self) -> Needs {
        let costs_by_path = self.budget().is_some_and(|budget| !budget.path_costs.is_empty());
        self.key.needs().union(Needs {
            path: costs_by_path || self.matchers().any(|matcher| !matcher.paths.is_empty()),
            host: self.matchers().any(|matcher| !matcher.hosts.is_empty()),
            geo: self.matchers().any(Matcher::reads_geo),
        })
    }

    /// The matchers of both `match` and `except`.
    pub fn matchers(&self) -> impl Iterator<Item = &Matcher> {
        self.matches.iter().chain(&self.excepts)
    }
}

pub(super) fn read(node: Node<'_>, shared: &Refusal, routes: &RouteNames) -> Option<Rule> {
    node.require(node.is_table(), "a rule has a name: put its keys under a heading such as [rule.everyone]")?;
    let table = node.table(fields::RULE)?;
    let matchers = |field| table.read(field, |node| node.each(|item| matcher::read(item, routes))).unwrap_or_default();
    let (matches, excepts) = (matchers("match"), matchers("except"));
    let key = table.read("key", databases::key).unwrap_or(KeySpec(vec![KeyPart::Ip]));
    let choices = [("ip", OnMissingKey::Ip), ("skip", OnMissingKey::Skip), ("refuse", OnMissingKey::Refuse)];
    let on_missing_key = table.read("on_missing_key", |node| node.choice(&choices)).unwrap_or(OnMissingKey::Ip);
    if on_missing_key != OnMissingKey::Ip && !key.0.iter().any(|part| part.is_value() || part.is_geo()) {
        table.forbid(&["on_missing_key"], "only a header, cookie, query, bearer, asn or country key can be missing");
    }
    let dry_run = table.read("dry_run", |node| node.boolean()).unwrap_or(false);
    let challenge = table.read("challenge", |node| node.boolean()).unwrap_or(false);
    let site_ban = site_ban(&table);

    let only = |own: &[&str], why| {
        table.allow_only(&[&["match", "except", "challenge", "dry_run", "refusal"], own].concat(), why)
    };
    let kind = if let Some(limit) = table.get("limit") {
        table.forbid(
            &["concurrency", "app_time", "bandwidth", "deny"],
            "a rule has one of limit, concurrency, app_time, bandwidth and deny; write two rules",
        );
        limit::read_limit(&table, limit, &key).map(|budget| Kind::Budget(budget.into()))
    } else if let Some(app_time) = table.get("app_time") {
        only(
            &["app_time", "key", "on_missing_key", "ban_for", "ban_scope"],
            "an `app_time` rule charges time, and is always a token bucket",
        );
        limit::read_app_time(&table, app_time, &key).map(|budget| Kind::Budget(budget.into()))
    } else if let Some(count) = table.get("concurrency") {
        only(
            &["concurrency", "key", "on_missing_key", "max_wait"],
            "a `concurrency` rule counts requests in flight, and has no budget",
        );
        let max_wait = table.read("max_wait", |node| node.span()).unwrap_or_default();
        count.integer(1..=1_000_000_000).map(|count| Kind::Places { count, max_wait })
    } else if let Some(speed) = table.get("bandwidth") {
        table.allow_only(
            &["match", "except", "bandwidth", "burst", "key", "on_missing_key"],
            "a `bandwidth` rule slows bytes down, and refuses nothing",
        );
        bandwidth::read(&table, speed).map(Kind::Bandwidth)
    } else if let Some(deny) = table.get("deny") {
        only(&["deny", "ban_for", "ban_scope"], "a `deny` rule counts nothing");
        if challenge {
            table.forbid(&["ban_for"], "a pass lifts no ban, so the check page would let nobody in");
        } else if !has_site_scope(&table) {
            table.forbid(
                &["ban_for"],
                "this rule refuses the address anyway. To ban it everywhere, add ban_scope = \"site\"",
            );
        }
        deny.require(deny.boolean()?, "`deny = false` does nothing: remove the rule, or try it with `dry_run = true`")
            .map(|()| Kind::Deny)
    } else {
        table.reject("this rule does nothing: give it a `limit`, `concurrency`, `app_time`, `bandwidth` or `deny`");
        None
    };

    let inherited = if kind == Some(Kind::Deny) { shared.for_denial() } else { shared.clone() };
    let refusal = match table.get("refusal") {
        Some(own) => refusal::read(own, inherited)?,
        None => inherited,
    };
    Some(Rule {
        name: node.label()?,
        matches,
        excepts,
        key,
        on_missing_key,
        kind: kind?,
        challenge,
        site_ban,
        dry_run,
        refusal,
    })
}

fn has_site_scope(table: &Section<'_>) -> bool {
    table.read("ban_scope", |node| node.choice(&[("rule", false), ("site", true)])).unwrap_or(false)
}

fn site_ban(table: &Section<'_>) -> Option<Span> {
    if !table.has("ban_for") {
        table.forbid(&["ban_scope"], "there is a ban only with `ban_for`");
    }
    if has_site_scope(table) { table.read("ban_for", |node| node.positive_span()) } else { None }
}

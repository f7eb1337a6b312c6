//! `penstock explain`. It asks the code that decides real requests.

use std::{fmt::Write, net::IpAddr, sync::Arc};

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri, header};
use serde::Serialize;

use super::{Report, Settings};
use crate::{
    limiter::{ActiveRule, Claim, Claims, FORM_PATH, Limiter, NoClaim},
    request::{Facts, Key, Quantifier, Readings, canonical, printable},
};

#[derive(clap::Args)]
pub struct Args {
    /// The request's method
    #[arg(short = 'X', long, default_value = "GET")]
    method: String,
    /// A request header, as 'Name: value'
    #[arg(short = 'H', long = "header", value_name = "HEADER")]
    headers: Vec<String>,
    /// The address that the connection comes from
    #[arg(long, value_name = "IP", default_value = "203.0.113.1")]
    from: IpAddr,
    /// A URL, or a path
    url: String,
    #[command(flatten)]
    report: Report,
}

#[derive(Serialize)]
struct Explanation {
    client: IpAddr,
    /// How the client's address was found.
    client_from: String,
    asn: Option<String>,
    country: Option<String>,
    /// Whether it has a valid pass. `None` if the file does not use `challenge`.
    pass: Option<bool>,
    path_readings: Vec<String>,
    route: Option<String>,
    /// Who it is in that route's queue, if there is one.
    queue: Option<String>,
    /// Why the request is turned away before any rule.
    error: Option<String>,
    rules: Vec<RuleExplanation>,
}

#[derive(Default, Serialize)]
struct RuleExplanation {
    name: String,
    applies: bool,
    /// The rule in words if it applies, or else why it does not.
    reason: String,
    key: Option<String>,
    fingerprint: Option<String>,
    tier: Option<String>,
    cost: Option<u64>,
    /// Those of the key's other values or readings, which are charged too.
    other_fingerprints: Vec<String>,
}

pub fn run(settings: &Settings, args: &Args) -> anyhow::Result<String> {
    let config = settings.load()?;
    let limiter = Limiter::detached(config.policy.clone());
    let (method, uri, headers) = args.request()?;
    let client = limiter.identify(args.from, &headers);
    let facts = limiter
        .facts(&method, &uri, &headers, Some(client))
        .ok()
        .context("the path is too long for how it is spelled: 414")?;

    let header = &limiter.client_policy().ip_header;
    let client_from =
        match (limiter.client_policy().trusted_proxies.contains(canonical(args.from)), headers.contains_key(header)) {
            (true, true) => format!("by {header}, since the peer is a trusted proxy"),
            (false, true) => format!("the peer; it is not a trusted proxy, so {header} is ignored"),
            (_, false) => "the peer".into(),
        };
    let is_form = limiter.challenge().is_some() && uri.path() == FORM_PATH;
    let route = facts.route.ok().filter(|_| !is_form);
    let error = if is_form {
        Some("none: Penstock takes the check page's form here, under no rule".into())
    } else {
        facts.route.err().map(|error| error.to_string())
    };
    let queue = route.and_then(|route| config.policy.queues.iter().find(|queue| queue.route == route.name));
    let queue = queue.map(|queue| match facts.pass {
        Some(pass) => format!("by its pass, fingerprint {}", Key::from(pass)),
        None => format!("by {}, fingerprint {}", queue.fair_by, queue.fair_by.one_key(&facts, client)),
    });
    let rules = if route.is_some() { limiter.rules() } else { &[] };
    let rules = rules.iter().map(|rule| explain_rule(rule, &facts));
    // They are shown even if no rule reads them yet.
    let readings = Readings::of(uri.path());
    let geo = config.policy.databases.look_up(client.counted_address());
    let explanation = Explanation {
        client: client.address,
        client_from,
        asn: geo.asn.map(|asn| asn.to_string()),
        country: geo.country.map(|country| country.to_string()),
        pass: limiter.challenge().map(|_| facts.pass.is_some()),
        path_readings: readings.iter().flat_map(Readings::iter).map(|reading| printable(reading.as_bytes())).collect(),
        route: route.map(|route| route.name.into()),
        queue,
        error,
        rules: rules.collect(),
    };
    args.report.show(&explanation, in_text)
}

impl Args {
    fn request(&self) -> anyhow::Result<(Method, Uri, HeaderMap)> {
        let whole = self.url.starts_with('/') || self.url.contains("://");
        let uri: Uri = if whole { self.url.parse() } else { format!("http://{}", self.url).parse() }
            .context("the URL cannot be read")?;
        let mut headers = HeaderMap::new();
        for line in &self.headers {
            let header = line
                .split_once(':')
                .and_then(|(name, value)| Some((name.trim().parse().ok()?, value.trim().parse().ok()?)));
            let (name, value): (HeaderName, HeaderValue) = header.context("a header is written as -H 'Name: value'")?;
            headers.append(name, value);
        }
        // As with curl, a Host header wins over the URL's.
        let uri = uri.path_and_query().filter(|_| headers.contains_key(header::HOST)).cloned().map_or(uri, Uri::from);
        Ok((self.method.to_uppercase().parse().context("the method cannot be read")?, uri, headers))
    }
}

fn explain_rule(active: &Arc<ActiveRule>, facts: &Facts<'_>) -> RuleExplanation {
    let rule = &active.config;
    let name = rule.name.clone();
    let mut claims = Claims::new();
    let reason = match Claim::add(&mut claims, active, facts) {
        Ok(()) => {
            claims.retain(|claim| claim.is_counted());
            let claim = claims.remove(0);
            return RuleExplanation {
                name,
                applies: true,
                reason: rule.to_string(),
                key: Some(claim.label()),
                fingerprint: Some(claim.key.to_string()),
                tier: rule.tier_name(claim.tier).map(Into::into),
                cost: (claim.cost > 0).then_some(claim.cost),
                other_fingerprints: claims.iter().map(|other| other.key.to_string()).collect(),
            };
        }
        Err(NoClaim::Exempt) => "the client is exempt".into(),
        Err(NoClaim::Unmatched) => {
            let mut fields: Vec<_> =
                rule.matches.iter().filter_map(|matcher| matcher.mismatch(facts, Quantifier::Any)).collect();
            fields.dedup();
            format!("its `match` does not hold for the {}", fields.join(" or the "))
        }
        Err(NoClaim::HasPass) => "the client has a pass".into(),
        Err(NoClaim::Excepted) => "its `except` holds".into(),
        Err(NoClaim::Skipped(error)) => format!("it is skipped, because {error}"),
        Err(NoClaim::BadKey(error)) if rule.dry_run => {
            format!("{error}, which would get 400 were this not a dry run")
        }
        Err(NoClaim::BadKey(error)) => format!("{error}, so the request gets 400"),
    };
    RuleExplanation { name, reason, ..RuleExplanation::default() }
}

fn in_text(explanation: &Explanation) -> String {
    let mut text = format!("Client  {} ({})\n", explanation.client, explanation.client_from);
    let geo: Vec<&str> = [&explanation.asn, &explanation.country].into_iter().filter_map(Option::as_deref).collect();
    if !geo.is_empty() {
        let _ = writeln!(text, "From    {}", geo.join(", "));
    }
    match explanation.pass {
        Some(true) => text += "Pass    valid\n",
        Some(false) => {
            text += "Pass    none that is valid (one is recognised here only if [challenge] has a `secret`)\n"
        }
        None => {}
    }
    let _ = writeln!(text, "Path    {}", explanation.path_readings.join("  or  "));
    let _ = writeln!(
        text,
        "Route   {}",
        explanation.route.as_ref().or(explanation.error.as_ref()).map_or("", String::as_str)
    );
    if let Some(queue) = &explanation.queue {
        let _ = writeln!(text, "Queue   {queue}");
    }
    text.push('\n');
    for rule in &explanation.rules {
        let _ = writeln!(
            text,
            "{} {}: {}",
            rule.name,
            if rule.applies { "applies" } else { "does not apply" },
            rule.reason
        );
        if let Some((key, fingerprint)) = rule.key.as_ref().zip(rule.fingerprint.as_ref()) {
            let tier = rule.tier.as_ref().map(|tier| format!(", tier {tier}")).unwrap_or_default();
            let cost = rule.cost.map(|cost| format!(", cost {cost}")).unwrap_or_default();
            let _ = writeln!(text, "  key {key}, fingerprint {fingerprint}{tier}{cost}");
        }
        for fingerprint in &rule.other_fingerprints {
            let _ = writeln!(text, "  and another value or reading of it, fingerprint {fingerprint}");
        }
    }
    text
}

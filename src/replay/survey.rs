//! Proposing rules from what a log shows: room for ordinary visitors, and less for hammering.

use std::io;

use foldhash::HashMap;
use http::{Method, Uri, header};
use ipnet::IpNet;

use super::{Inputs, logged::LoggedRequest};
use crate::{
    algorithm::{HOUR, MINUTE, Span, Timestamp},
    metrics::Frequent,
    request::{ClientPolicy, PathPattern, Readings},
};

/// Below these, a log shows too little of ordinary visitors to advise from.
const THIN_REQUESTS: u64 = 500;
const THIN_CLIENTS: usize = 20;

/// The limit for everyone is so many times the busiest ordinary minute, and at least the floor.
const ROOM: u64 = 2;
const FLOOR: u64 = 120;

/// An endpoint's limit is so many times its median client's busiest quarter of an hour, and at least the floor.
const ENDPOINT_PERIOD: Span = Span::from_secs(15 * 60);
const ENDPOINT_ROOM: u64 = 5;
const ENDPOINT_FLOOR: u64 = 10;

/// A client hammers an endpoint if it reaches so many times that limit.
const HAMMERING: u64 = 4;

const MAX_ENDPOINT_RULES: usize = 5;

pub struct Advice {
    pub rules: Vec<Proposal>,
    /// Why the log is too thin to advise from, if it is.
    pub thin: Option<String>,
}

pub struct Proposal {
    pub name: String,
    /// A method and a path, or `None` for every request.
    pub endpoint: Option<(String, String)>,
    pub limit: String,
    pub evidence: String,
}

/// The most requests in any span of a period, estimated from two fixed windows.
#[derive(Clone, Copy, Default)]
struct Peak {
    window: u64,
    previous: u64,
    current: u64,
    most: u64,
    requests: u64,
    failures: u64,
}

impl Peak {
    fn note(&mut self, line: &LoggedRequest, period: Span) {
        let window = (line.time.since_epoch() / period).max(self.window);
        if window > self.window {
            (self.previous, self.current, self.window) =
                (if window == self.window + 1 { self.current } else { 0 }, 0, window);
        }
        (self.current, self.requests) = (self.current + 1, self.requests + 1);
        self.failures += u64::from(line.status.is_client_error());
        self.most = self.most.max(self.current + self.previous * (period - line.time.since_epoch() % period) / period);
    }
}

type Clients = HashMap<IpNet, Peak>;

pub fn survey(policy: &ClientPolicy, mut inputs: Inputs) -> io::Result<Advice> {
    let (mut clients, mut endpoints) = (Clients::default(), Frequent::<(Method, String), Clients, 256>::default());
    let (mut referring_hosts, mut own_host) = (Frequent::<String, u64, 16>::default(), String::new());
    let mut self_calls = Frequent::<(Method, String), Frequent<String, u64, 4>, 256>::default();
    let mut times = None;
    while let Some(line) = inputs.next()? {
        let client = policy.identify(line.peer, &line.headers);
        let Some(path) =
            Readings::of(line.uri.path()).ok().filter(|_| !policy.trusted_proxies.contains(client.address))
        else {
            continue;
        };
        times = Some((times.map_or(line.time, |(first, _)| first), line.time));
        clients.entry(client.network).or_default().note(&line, MINUTE);
        if let Some(host) = host_in(&line, header::HOST).or_else(|| host_in(&line, header::REFERER)) {
            referring_hosts.note(host, || 0).into_iter().for_each(|count| *count += 1);
        }
        // Reading a page that works is what visitors do. Hammering is sending, or failing, over and over.
        if !line.method.is_safe() || matches!(line.status.as_u16(), 401 | 403) {
            let endpoint = (line.method.clone(), path.normal().to_owned());
            if let Some((callers, host)) =
                self_calls.note(endpoint.clone(), Frequent::default).zip(host_in(&line, header::USER_AGENT))
            {
                callers.note(host, || 0).into_iter().for_each(|count| *count += 1);
            }
            endpoints
                .note(endpoint, Clients::default)
                .into_iter()
                .for_each(|users| users.entry(client.network).or_default().note(&line, ENDPOINT_PERIOD));
        }
    }
    referring_hosts.iter().max_by_key(|&(host, count)| (count, host)).inspect(|(host, _)| own_host.clone_from(host));

    // A caller whose user agent names the site itself is the site, and a limit there would break it.
    let own_calls = |endpoint| {
        let callers = self_calls.iter().filter(|(other, _)| *other == endpoint).flat_map(|(_, callers)| callers.iter());
        callers.filter(|(host, _)| **host == own_host).map(|(_, count)| count).sum::<u64>()
    };
    let not_own = endpoints
        .iter()
        .filter(|(endpoint, users)| own_calls(*endpoint) * 2 < users.values().map(|peak| peak.requests).sum());
    let mut hammered: Vec<_> = not_own.filter_map(|(endpoint, users)| Hammered::find(endpoint, users)).collect();
    hammered.sort_by_key(|found| (std::cmp::Reverse(found.requests), found.proposal.endpoint.clone()));
    hammered.truncate(MAX_ENDPOINT_RULES);

    let thin = thinness(&clients, times.map_or(Span::ZERO, |(first, last): (Timestamp, Timestamp)| last - first));
    for culprit in hammered.iter().flat_map(|found| &found.culprits) {
        clients.remove(culprit);
    }
    let mut rules = vec![for_everyone(&clients)];
    for Hammered { mut proposal, .. } in hammered {
        if rules.iter().any(|rule| rule.name == proposal.name) {
            proposal.name = format!("{}-{}", proposal.name, rules.len());
        }
        rules.push(proposal);
    }
    Ok(Advice { rules, thin })
}

/// The host that a header names, alone or in a URL, without `www.`.
fn host_in(line: &LoggedRequest, name: header::HeaderName) -> Option<String> {
    let text = line.headers.get(&name)?.to_str().ok()?;
    let authority =
        if name == header::HOST { text } else { text.split_once("://")?.1.split(['/', ' ', ')', ';']).next()? };
    Some(authority.parse::<Uri>().ok()?.host()?.trim_start_matches("www.").to_ascii_lowercase())
}

fn thinness(clients: &Clients, span: Span) -> Option<String> {
    let requests: u64 = clients.values().map(|peak| peak.requests).sum();
    (requests < THIN_REQUESTS || clients.len() < THIN_CLIENTS || span < HOUR).then(|| {
        format!(
            "This log is too thin to advise from: {requests} requests from {} known clients in {} minutes. Take these numbers as \
             a guess, and try again with a day of traffic.",
            clients.len(),
            span / MINUTE
        )
    })
}

fn sorted_peaks<'a>(peaks: impl Iterator<Item = &'a Peak>) -> Vec<u64> {
    let mut peaks: Vec<_> = peaks.map(|peak| peak.most).collect();
    peaks.sort_unstable();
    peaks
}

/// The next number up that a person would choose.
fn round_up(number: u64) -> u64 {
    let unit = (10_u64.pow(number.max(10).ilog10()) / 2).max(5);
    number.div_ceil(unit) * unit
}

fn for_everyone(clients: &Clients) -> Proposal {
    let peaks = sorted_peaks(clients.values().filter(|peak| peak.failures * 2 <= peak.requests));
    let at = |thousandths: usize| peaks.get(peaks.len().saturating_sub(1) * thousandths / 1000).copied().unwrap_or(0);
    // The very top may be a scraper that nothing else gives away, but only if it is far above the rest.
    let usual_top = at(999).max(at(1000).min(5 * at(990)));
    let evidence = format!(
        "In their busiest minute, half of {} ordinary visitors sent at most {}, 99% at most {}, and the busiest {}. Clients that \
         mostly got errors, or that hammered an endpoint, are left out of this.",
        peaks.len(),
        at(500),
        at(990),
        at(1000)
    );
    Proposal {
        name: "everyone".into(),
        endpoint: None,
        limit: format!("{}/min", round_up(ROOM * usual_top).max(FLOOR)),
        evidence,
    }
}

struct Hammered {
    proposal: Proposal,
    culprits: Vec<IpNet>,
    /// The culprits' requests.
    requests: u64,
}

impl Hammered {
    fn find((method, path): &(Method, String), users: &Clients) -> Option<Self> {
        let peaks = sorted_peaks(users.values());
        // With so few users, the median may be the attacker. Then failures are the only evidence.
        let failing =
            users.values().map(|peak| peak.failures * 2).sum::<u64>() > users.values().map(|peak| peak.requests).sum();
        let usual = if failing && peaks.len() < 3 { 1 } else { peaks[(peaks.len() - 1) / 2] };
        let limit = round_up(ENDPOINT_ROOM * usual).max(ENDPOINT_FLOOR);
        let (culprits, counts): (Vec<IpNet>, Vec<u64>) = users
            .iter()
            .filter(|(_, peak)| peak.most >= HAMMERING * limit)
            .map(|(client, peak)| (*client, peak.requests))
            .unzip();
        let literal = path.bytes().all(|byte| byte.is_ascii_graphic() && !b"*$%".contains(&byte))
            && path.parse::<PathPattern>().is_ok();
        let plain_method = method.as_str().bytes().all(|byte| byte.is_ascii_uppercase());
        if culprits.is_empty() || !literal || !plain_method || path.len() > 200 {
            return None;
        }
        let (requests, all): (u64, u64) = (counts.iter().sum(), users.values().map(|peak| peak.requests).sum());
        let words: Vec<_> = path.split(|c: char| !c.is_ascii_alphanumeric()).filter(|word| !word.is_empty()).collect();
        let name: String =
            [&[method.as_str()], &words[..]].concat().join("-").to_lowercase().chars().take(48).collect();
        let evidence = format!(
            "{} of {} clients sent {requests} of {all} requests to {method} {path}, up to {} in 15 minutes. The median client \
             sent at most {}.",
            culprits.len(),
            users.len(),
            peaks[peaks.len() - 1],
            peaks[(peaks.len() - 1) / 2],
        );
        let proposal = Proposal {
            name,
            endpoint: Some((method.to_string(), path.clone())),
            limit: format!("{limit}/15min"),
            evidence,
        };
        Some(Self { proposal, culprits, requests })
    }
}

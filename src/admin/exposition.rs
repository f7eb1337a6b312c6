//! `/metrics`, in Prometheus's text format.
//!
//! Label values are names from the file, which hold nothing that needs escaping. None comes from a client.

use std::{
    fmt::{Display, Write},
    sync::atomic::Ordering::Relaxed,
};

use crate::{
    algorithm::{Micros, SECOND},
    limiter::Outcome,
    log,
    metrics::{Counters, Histogram},
    proxy::{Backend, Hub, Site},
};

#[derive(Default)]
struct Page(String);

impl Page {
    /// A family of samples, each with what follows the name: a suffix, labels or nothing.
    fn family<V: Display>(
        &mut self,
        name: &str,
        kind: &str,
        help: &str,
        samples: impl IntoIterator<Item = (String, V)>,
    ) {
        let _ = writeln!(self.0, "# HELP penstock_{name} {help}\n# TYPE penstock_{name} {kind}");
        for (labels, value) in samples {
            let _ = writeln!(self.0, "penstock_{name}{labels} {value}");
        }
    }

    fn single(&mut self, name: &str, kind: &str, help: &str, value: impl Display) {
        self.family(name, kind, help, [(String::new(), value)]);
    }

    fn histograms(&mut self, name: &str, help: &str, backends: &[Backend], histogram: fn(&Backend) -> &Histogram) {
        let seconds = |span: Micros| span as f64 / SECOND as f64;
        let samples = backends.iter().flat_map(|backend| {
            let (route, (buckets, sum)) = (&backend.route.name, histogram(backend).read());
            let count = buckets.last().map_or(0, |&(_, count)| count);
            let bucket = move |(bound, count): (Option<Micros>, u64)| {
                let bound = bound.map_or("+Inf".into(), |bound| seconds(bound).to_string());
                (format!("_bucket{{route=\"{route}\",le=\"{bound}\"}}"), count as f64)
            };
            let totals = [
                (format!("_sum{{route=\"{route}\"}}"), seconds(sum)),
                (format!("_count{{route=\"{route}\"}}"), count as f64),
            ];
            buckets.into_iter().map(bucket).chain(totals)
        });
        self.family(name, "histogram", help, samples);
    }
}

pub fn render(hub: &Hub, site: &Site) -> String {
    let (mut page, rules, backends) = (Page::default(), &site.limiter.rules, &site.backends);
    let decisions = rules.iter().flat_map(|enforcer| {
        let labels = |outcome: Outcome| format!("{{rule=\"{}\",outcome=\"{}\"}}", enforcer.rule.name, outcome.name());
        Outcome::ALL.map(labels).into_iter().zip(enforcer.stats.totals())
    });
    page.family("decisions_total", "counter", "Decisions, by rule and outcome.", decisions);
    let tables = || rules.iter().map(|enforcer| (format!("{{rule=\"{}\"}}", enforcer.rule.name), &enforcer.table));
    page.family(
        "keys",
        "gauge",
        "Keys that a rule remembers on this node.",
        tables().map(|(labels, table)| (labels, table.keys())),
    );
    page.family(
        "evictions_total",
        "counter",
        "Keys forgotten early, at max_keys.",
        tables().map(|(labels, table)| (labels, table.evictions())),
    );

    let by_class = |(route, counters): (&str, &Counters<5>)| {
        (1..)
            .zip(counters.totals())
            .map(|(class, count)| (format!("{{route=\"{route}\",class=\"{class}xx\"}}"), count))
            .collect::<Vec<_>>()
    };
    let routes = backends.iter().map(|backend| (backend.route.name.as_str(), &backend.stats.responses));
    page.family(
        "responses_total",
        "counter",
        "Answers to clients, Penstock's own included.",
        routes.chain([("", &hub.unrouted)]).flat_map(by_class),
    );
    page.histograms("upstream_latency_seconds", "From forwarding to the response head.", backends, |backend| {
        &backend.stats.latency
    });
    page.histograms("queue_wait_seconds", "Time in an upstream's fair queue.", backends, |backend| {
        &backend.stats.queue_wait
    });
    let depths =
        backends.iter().map(|backend| (format!("{{route=\"{}\"}}", backend.route.name), backend.queue.depth()));
    page.family("queue_depth", "gauge", "Requests in an upstream's fair queue.", depths);

    let (store_up, store_errors) = site.limiter.shared.store.health();
    page.single("connections", "gauge", "Open client connections.", hub.census.open());
    page.single("max_connections", "gauge", "The bound on client connections.", hub.census.limit());
    page.single("held_requests", "gauge", "Requests that rules are holding.", site.limiter.shared.held());
    page.single(
        "store_up",
        "gauge",
        "0 while Redis is not in use, or the state file cannot be saved.",
        u8::from(store_up),
    );
    page.single("store_errors_total", "counter", "Failed Redis commands, and failed saves.", store_errors);
    page.single(
        "last_reload_successful",
        "gauge",
        "0 if the last reload was rejected.",
        u8::from(hub.reload_ok.load(Relaxed)),
    );
    page.single(
        "log_lines_dropped_total",
        "counter",
        "Log lines that could not be written.",
        log::DROPPED.load(Relaxed),
    );
    page.0
}

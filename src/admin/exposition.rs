//! `/metrics`, in Prometheus's text format.
//!
//! Label values are names from the file, which hold nothing that needs escaping. None comes from a client.

use std::{
    fmt::{Display, Write},
    sync::{Arc, atomic::Ordering::Relaxed},
};

use crate::{
    algorithm::{Span, Timestamp},
    limiter::Outcome,
    log,
    metrics::{Histogram, StatusCounters},
    proxy::{ActiveUpstream, Class, Generation, QueueStatus, Resource, Shared, resident_memory},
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

    fn histograms(
        &mut self,
        name: &str,
        help: &str,
        upstreams: &[Arc<ActiveUpstream>],
        histogram: fn(&ActiveUpstream) -> &Histogram,
    ) {
        let samples = upstreams.iter().flat_map(|upstream| {
            let (route, (buckets, sum)) = (upstream.route.name(), histogram(upstream).read());
            let count = buckets.last().map_or(0, |&(_, count)| count);
            let bucket = move |(bound, count): (Option<Span>, u64)| {
                let bound = bound.map_or("+Inf".into(), |bound| bound.as_secs_f64().to_string());
                (format!("_bucket{{route=\"{route}\",le=\"{bound}\"}}"), count as f64)
            };
            let totals = [
                (format!("_sum{{route=\"{route}\"}}"), sum.as_secs_f64()),
                (format!("_count{{route=\"{route}\"}}"), count as f64),
            ];
            buckets.into_iter().map(bucket).chain(totals)
        });
        self.family(name, "histogram", help, samples);
    }
}

pub fn render(shared: &Shared, generation: &Generation) -> String {
    let (mut page, rules, upstreams) = (Page::default(), generation.limiter.rules(), &generation.upstreams);
    let decisions = rules.iter().flat_map(|rule| {
        let labels = |outcome: Outcome| format!("{{rule=\"{}\",outcome=\"{}\"}}", rule.name(), outcome.name());
        Outcome::OF_RULES.map(labels).into_iter().zip(rule.stats.totals())
    });
    page.family("decisions_total", "counter", "Decisions, by rule and outcome.", decisions);
    let by_rule = || rules.iter().map(|rule| (format!("{{rule=\"{}\"}}", rule.name()), rule));
    page.family(
        "keys",
        "gauge",
        "Keys that a rule remembers on this node.",
        by_rule().map(|(labels, rule)| (labels, rule.keys())),
    );
    page.family(
        "evictions_total",
        "counter",
        "Keys forgotten early, at max_keys.",
        by_rule().map(|(labels, rule)| (labels, rule.table.evictions())),
    );
    let site_bans =
        rules.iter().filter_map(|rule| Some((format!("{{rule=\"{}\"}}", rule.name()), rule.site_bans.as_ref()?.len())));
    page.family("site_bans", "gauge", "Addresses that a rule has banned from the whole site.", site_bans);

    let by_class = |(route, counters): (&str, &StatusCounters)| {
        counters
            .totals()
            .map(|(class, count)| (format!("{{route=\"{route}\",class=\"{class}xx\"}}"), count))
            .collect::<Vec<_>>()
    };
    let routes = upstreams.iter().map(|upstream| (upstream.route.name(), &upstream.stats.responses));
    page.family(
        "responses_total",
        "counter",
        "Answers to clients, Penstock's own included.",
        routes.chain([("", &shared.unrouted)]).flat_map(by_class),
    );
    page.histograms("upstream_latency_seconds", "From forwarding to the response head.", upstreams, |upstream| {
        &upstream.stats.latency
    });
    page.histograms("queue_wait_seconds", "Time in an upstream's fair queue.", upstreams, |upstream| {
        &upstream.stats.queue_wait
    });
    load(&mut page, generation);

    let store = generation.limiter.store_health();
    page.single("connections", "gauge", "Open client connections.", shared.connections.open());
    page.single("max_connections", "gauge", "The bound on client connections.", shared.connections.limit());
    capacity(&mut page, shared, generation);
    page.single("held_requests", "gauge", "Requests that rules are holding.", generation.limiter.held());
    page.single(
        "store_up",
        "gauge",
        "0 while Redis or a shard of it is not in use or refuses commands, or the state file cannot be saved.",
        u8::from(store.up),
    );
    page.single("store_errors_total", "counter", "Failed Redis commands, and failed saves.", store.errors);
    page.single(
        "last_reload_successful",
        "gauge",
        "0 if the last reload was rejected.",
        u8::from(shared.reload_ok.load(Relaxed)),
    );
    page.single(
        "log_lines_dropped_total",
        "counter",
        "Log lines that could not be written.",
        log::DROPPED.load(Relaxed),
    );
    page.0
}

/// How busy each route's app and queue are.
fn load(page: &mut Page, generation: &Generation) {
    let now = generation.limiter.now();
    let routes: Vec<_> = generation.upstreams.iter().map(|upstream| (&**upstream, upstream.queue_status())).collect();
    type Read<T> = fn(&ActiveUpstream, Option<&QueueStatus>, Timestamp) -> Option<T>;

    let by_route: [(&str, &str, &str, Read<u64>); 7] = [
        ("upstream_in_flight", "gauge", "Requests that the app has not yet answered.", |upstream, _, _| {
            Some(upstream.stats.in_flight())
        }),
        ("upstream_errors_total", "counter", "The app's 5xx, and its failures to answer.", |upstream, _, _| {
            Some(upstream.stats.totals().errors)
        }),
        (
            "overloaded",
            "gauge",
            "1 from a long wait or a shed request until ten seconds after the last.",
            |upstream, _, now| Some(upstream.stats.overloaded_for(now).is_some().into()),
        ),
        ("paused", "gauge", "1 while an upstream with obey_retry_after is sent nothing.", |upstream, _, now| {
            Some(upstream.pause.as_ref()?.remaining(now).is_some().into())
        }),
        ("queue_depth", "gauge", "Requests in an upstream's fair queue.", |_, queue, _| {
            Some(queue.map_or(0, |queue| queue.waiting.iter().sum::<usize>() as u64))
        }),
        ("places", "gauge", "An upstream's concurrency, as written or as auto has chosen it.", |_, queue, _| {
            Some(queue?.places as u64)
        }),
        ("regulars", "gauge", "Clients that an upstream's queue knows as regulars.", |upstream, _, _| {
            Some(upstream.regulars.as_ref()?.count() as u64)
        }),
    ];
    for (name, kind, help, read) in by_route {
        let samples = routes.iter().filter_map(|(upstream, queue)| {
            Some((format!("{{route=\"{}\"}}", upstream.route.name()), read(upstream, queue.as_ref(), now)?))
        });
        page.family(name, kind, help, samples);
    }

    type ReadClasses = fn(&ActiveUpstream, &QueueStatus) -> [u64; 4];
    let by_class: [(&str, &str, &str, ReadClasses); 4] = [
        ("places_in_use", "gauge", "Places that a class holds.", |_, queue| queue.running.map(|count| count as u64)),
        ("queue_waiting", "gauge", "A class's requests in the queue.", |_, queue| {
            queue.waiting.map(|count| count as u64)
        }),
        ("shed_total", "counter", "Requests that found no place, and got a plain 503.", |upstream, _| {
            upstream.stats.shed.totals()
        }),
        ("challenged_total", "counter", "Requests that found no place, and got the check page.", |upstream, _| {
            upstream.stats.challenged.totals()
        }),
    ];
    for (name, kind, help, read) in by_class {
        let samples = routes.iter().filter_map(|(upstream, queue)| {
            let labels = |class: Class| format!("{{route=\"{}\",class=\"{}\"}}", upstream.route.name(), class.name());
            Some(Class::ALL.map(labels).into_iter().zip(read(upstream, queue.as_ref()?)))
        });
        page.family(name, kind, help, samples.flatten());
    }
    page.single("passes_total", "counter", "Passes that this node has given.", generation.limiter.passes_given());
}

fn capacity(page: &mut Page, shared: &Shared, generation: &Generation) {
    let capacity = &shared.capacity;
    if let Some(resident) = resident_memory() {
        page.single("memory_bytes", "gauge", "Resident memory.", resident);
    }
    page.single("max_memory_bytes", "gauge", "The bound on resident memory.", generation.memory.max_memory);
    for (name, resource, what) in [
        ("traffic_memory_bytes", Resource::Memory, "memory counted for connections, requests and buffers"),
        ("descriptors", Resource::Descriptors, "descriptors of connections to clients and to apps"),
    ] {
        page.single(name, "gauge", &format!("The {what}."), capacity.used(resource));
        page.single(&format!("max_{name}"), "gauge", &format!("The bound on the {what}."), capacity.limit(resource));
    }
    page.family(
        "connections_evicted_total",
        "counter",
        "Connections closed to make room, by what they were doing.",
        capacity.evictions().map(|(standing, count)| (format!("{{state=\"{}\"}}", standing.name()), count)),
    );
    let turned_away = [("connection", &capacity.connections_turned_away), ("request", &capacity.requests_turned_away)];
    page.family(
        "turned_away_total",
        "counter",
        "New connections and requests for which there was no room.",
        turned_away.map(|(kind, count)| (format!("{{kind=\"{kind}\"}}"), count.load(Relaxed))),
    );
}

//! What floods and heavy use take, and how well Penstock's own count of memory follows that.

use std::time::Instant;

use crate::support::*;

struct Flooded {
    proxy: Proxy,
    certificate: Certificate,
    _app: BusyApp,
}

impl Flooded {
    fn start(max_memory: &str) -> Self {
        let app = BusyApp::start();
        let certificate = Certificate::new("localhost");
        let proxy = Proxy::start(&flooded_config(&format!("max_memory = '{max_memory}'; {ADMIN}"), &app, &certificate));
        Self { proxy, certificate, _app: app }
    }

    fn flooder(&self) -> Flooder<'_> {
        Flooder::new(self.proxy.address, self.proxy.tls_address(), &self.certificate)
    }

    fn peak(&self) -> u64 {
        self.proxy.process.memory("VmHWM") / 1_000_000
    }

    fn evicted(&self) -> [f64; 4] {
        ["ending", "idle", "stalled", "active"]
            .map(|state| self.proxy.metric(&format!("connections_evicted_total{{state='{state}'}}")))
    }
}

pub fn floods(_: &crate::Lab) {
    println!("  with max_memory = 128MB; closed connections are those ending, idle, stalled and active");
    for floods in Flood::ALL.chunks(1).chain([&Flood::ALL[..]]) {
        let flooded = Flooded::start("128MB");
        let flooder = flooded.flooder();
        let started = Instant::now();
        let asked = with_a_polite_client(flooded.proxy.address, flooded.proxy.admin_address(), || {
            flooder.send(floods);
            pause(2000);
        });
        let name = if let [flood] = floods { format!("{flood:?}") } else { "all together".into() };
        println!(
            "  {name:18} peak {:3} MB, closed {:?}; {asked} polite requests in {:.0?}",
            flooded.peak(),
            flooded.evicted(),
            started.elapsed()
        );
        assert!(flooded.peak() < 128);
    }
}

pub fn heavy_use(_: &crate::Lab) {
    let flooded = Flooded::start("256MB");
    let count = flooded.flooder().websockets(5000);
    println!("  {count} of 5000 WebSockets over TLS, in at most {} MB", flooded.peak());
    let flooded = Flooded::start("256MB");
    let count = flooded.flooder().steady_downloads(1000);
    println!("  {count} of 1000 steady downloads, in at most {} MB", flooded.peak());
}

/// With room to spare, so that nothing is closed.
pub fn counted(_: &crate::Lab) {
    for flood in Flood::ALL.into_iter().filter(|flood| ![Flood::NewKeys, Flood::SlowStreams].contains(flood)) {
        let flooded = Flooded::start("8GB");
        let mut flooder = flooded.flooder();
        flooder.divisor = 2;
        flooded.proxy.ask("GET /");
        let before = flooded.proxy.process.memory("VmRSS");
        flooder.send(&[flood]);
        pause(3000);
        let connections = flooded.proxy.metric("connections");
        println!(
            "  {:18} {:7.0} bytes a connection, counted as {:7.0}",
            format!("{flood:?}"),
            (flooded.proxy.process.memory("VmRSS") - before) as f64 / connections,
            flooded.proxy.metric("traffic_memory_bytes") / connections
        );
    }
}

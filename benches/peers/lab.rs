//! The origin, the proxies with like settings, and the load.

use std::{fs, net::SocketAddr, process::Command};

use tempfile::TempDir;

use crate::support::*;

/// The proxy has one core. The load and the origin share the other.
const PROXY_CORE: &str = "0";
const LOAD_CORE: &str = "1";

/// The machine's speed drifts, so proxies take many short turns.
const ROUNDS: usize = 9;

/// With Host, a browser's ten.
const BROWSER: [&str; 9] = [
    "User-Agent: Mozilla/5.0 (X11; Linux x86_64; rv:140.0) Gecko/20100101 Firefox/140.0",
    "Accept: text/html,application/xhtml+xml,application/xml;q=0.9,*/*;q=0.8",
    "Accept-Language: en-US,en;q=0.5",
    "Accept-Encoding: gzip, deflate, br, zstd",
    "Referer: https://example.com/articles/",
    "Cookie: session=0123456789abcdef0123456789abcdef; theme=dark",
    "Sec-Fetch-Dest: document",
    "Sec-Fetch-Mode: navigate",
    "Sec-Fetch-Site: same-origin",
];

/// Quicker than nginx's defaults, and with nothing written to disk.
pub const LARGE_BUFFERS: &str = "proxy_buffers 8 64k; proxy_request_buffering off; client_body_buffer_size 64k;";

pub struct Lab {
    pub folder: TempDir,
    pub origin: u16,
    pub certificate: Certificate,
    _origin: Process,
}

pub struct Subject {
    pub name: String,
    pub process: Process,
    pub port: u16,
    pub tls_port: u16,
}

/// What all proxies of a row are set up with.
#[derive(Clone, Copy, Default)]
pub struct Setup {
    /// The limit is one that the load is always over, and not one that it never reaches.
    pub refuses: bool,
    pub logs: bool,
}

impl Process {
    /// The nanoseconds that its threads have run for.
    pub fn cpu_time(&self) -> u64 {
        let threads = fs::read_dir(format!("/proc/{}/task", self.id())).unwrap().flatten();
        threads
            .filter_map(|thread| {
                fs::read_to_string(thread.path().join("schedstat")).ok()?.split(' ').next()?.parse::<u64>().ok()
            })
            .sum()
    }
}

pub fn pinned(core: &str, inner: &Command) -> Command {
    let mut outer = command(&format!("taskset -c {core}"));
    outer.arg(inner.get_program()).args(inner.get_args());
    outer
}

impl Lab {
    pub fn start() -> Self {
        let (folder, origin) = (TempDir::new().unwrap(), free_port());
        fs::write(folder.path().join("large"), vec![b'x'; 1 << 20]).unwrap();
        fs::File::create(folder.path().join("huge")).unwrap().set_len(1 << 30).unwrap();
        let locations = format!(
            "location / {{ return 200 'Hello, world'; }} location ~ ^/(large|huge)$ {{ root {}; sendfile on; }}",
            folder.path().display()
        );
        let nginx = nginx_command(
            folder.path(),
            &format!("keepalive_requests 1000000000; server {{ listen {}; {locations} }}", local(origin)),
        );
        let process = Process::spawn(&mut pinned(LOAD_CORE, &nginx));
        wait_for_port(origin);
        Self { folder, origin, certificate: Certificate::new("localhost"), _origin: process }
    }

    pub fn file(&self, text: &str, ending: &str) -> String {
        let path = self.folder.path().join(format!("{}.{ending}", free_port()));
        fs::write(&path, text).unwrap();
        path.display().to_string()
    }

    /// Starts what `command` gives for a plain and a TLS port.
    pub fn subject(&self, name: &str, command: impl FnOnce(u16, u16) -> Command) -> Subject {
        let (port, tls_port) = (free_port(), free_port());
        let process = Process::spawn(&mut pinned(PROXY_CORE, &command(port, tls_port)));
        wait_for_port(port);
        eventually("it serves", || connect(local(port)).ask("GET /").status() != 404);
        Subject { name: name.into(), process, port, tls_port }
    }

    pub fn penstock_with(&self, name: &str, binary: &str, config: &str) -> Subject {
        self.subject(name, |port, tls_port| {
            let upstream = if config.contains("upstream") {
                String::new()
            } else {
                format!("upstream = '{}'", local(self.origin))
            };
            let store =
                if config.contains("store.file") || config.contains("store.redis") { "" } else { "store.file = false" };
            let tls =
                format!("tls = {{ listen = '{}', certificates = {} }}", local(tls_port), self.certificate.entry());
            command(&format!(
                "{binary} -c {}",
                self.file(&whole(&format!("listen = '{}'; {upstream}; {store}; {tls}; {config}", local(port))), "toml")
            ))
        })
    }

    pub fn penstock(&self, setup: Setup) -> Subject {
        let log = if setup.logs { format!("log.access = '{}'", self.file("", "log")) } else { String::new() };
        self.penstock_with(
            "Penstock",
            BINARY,
            &format!("{log}; rule.a.limit = '{}'", if setup.refuses { "1/min" } else { "1000000/s" }),
        )
    }

    pub fn nginx(&self, setup: Setup) -> Subject {
        self.nginx_with(setup, local(self.origin), LARGE_BUFFERS)
    }

    pub fn nginx_with(&self, setup: Setup, origin: SocketAddr, buffers: &str) -> Subject {
        let (rate, burst) = if setup.refuses { ("1r/m", "") } else { ("1000000r/s", "burst=1000000 nodelay") };
        let log = if setup.logs {
            format!("access_log {} combined buffer=64k;", self.file("", "log"))
        } else {
            String::new()
        };
        let (cert, key) = (self.certificate.file("pem"), self.certificate.file("key"));
        self.subject("nginx", |port, tls_port| {
            let http = format!(
                "limit_req_zone $binary_remote_addr zone=z:10m rate={rate}; limit_req_status 429; keepalive_requests 1000000000;
                 upstream app {{ server {origin}; keepalive 256; keepalive_requests 1000000000; }}
                 server {{ listen {}; listen {} ssl http2; ssl_certificate {cert:?}; ssl_certificate_key {key:?}; ssl_protocols TLSv1.3; {log}
                   location / {{ limit_req zone=z {burst}; proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection '';
                     {buffers} proxy_max_temp_file_size 0; proxy_set_header Host $http_host;
                     proxy_set_header X-Forwarded-For $remote_addr; proxy_set_header X-Forwarded-Proto $scheme;
                     proxy_set_header X-Forwarded-Host $http_host; proxy_set_header X-Real-IP $remote_addr; }} }}",
                local(port), local(tls_port)
            );
            nginx_command(self.folder.path(), &http)
        })
    }

    /// `server` is the app's address, and any options for it.
    pub fn haproxy_to(&self, setup: Setup, server: &str) -> Subject {
        let pem = self.file(
            &["pem", "key"].map(|ending| fs::read_to_string(self.certificate.file(ending)).unwrap()).concat(),
            "pem",
        );
        self.subject("HAProxy", |port, tls_port| {
            let config = format!(
                "global\n nbthread 1\n maxconn 4000\nlisten a\n mode http\n bind {}\n bind {} ssl crt {pem} alpn h2,http/1.1
                 timeout client 60s\n timeout server 60s\n timeout connect 5s\n timeout queue 60s\n http-reuse always\n option splice-auto
                 option forwardfor\n stick-table type ip size 1m expire 60s store http_req_rate(60s)\n http-request track-sc0 src
                 http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {} }}
                 http-request set-header X-Forwarded-Proto http\n http-request set-header X-Forwarded-Host %[req.hdr(host)]
                 http-request set-header X-Real-IP %[src]\n server s {server}\n",
                local(port), local(tls_port), if setup.refuses { 1 } else { 60_000_000 }
            );
            command(&format!("haproxy -db -f {}", self.file(&config, "cfg")))
        })
    }

    pub fn haproxy(&self, setup: Setup) -> Subject {
        self.haproxy_to(setup, &local(self.origin).to_string())
    }

    /// `store` is further fields of its `rateLimit`.
    pub fn traefik(&self, setup: Setup, store: &str) -> Subject {
        let limit = if setup.refuses { "average = 1, period = '1m'" } else { "average = 1000000, burst = 1000000" };
        let routes = format!(
            "http.routers.r = {{ rule = 'PathPrefix(`/`)', service = 's', middlewares = ['m'] }}
             http.services.s.loadBalancer.servers = [{{ url = 'http://{}' }}]\nhttp.middlewares.m.rateLimit = {{ {limit}{store} }}",
            local(self.origin)
        );
        self.subject("Traefik", |port, _| {
            command(&format!(
                "{TRAEFIK} --entrypoints.web.address={} --providers.file.filename={}",
                local(port),
                self.file(&routes, "toml")
            ))
        })
    }

    /// A wrk script that takes its client addresses in turn from `count`, starting where the last run ended.
    pub fn addresses(&self, count: u64, from: u64) -> String {
        let script = format!(
            "local n = {from}\nfunction request()\n n = (n + 1) % {count}
             wrk.headers['X-Forwarded-For'] = string.format('10.%d.%d.%d', n / 65536, n / 256 % 256, n % 256)\n return wrk.format()\nend"
        );
        format!("-s {}", self.file(&script, "lua"))
    }
}

pub fn load(line: &str) -> String {
    run(pinned(LOAD_CORE, &command(line)).args(BROWSER.iter().flat_map(|header| ["-H", header])))
}

fn number_before(report: &str, marker: &str) -> u64 {
    report
        .split_once(marker)
        .unwrap_or_else(|| panic!("{report}"))
        .0
        .split_whitespace()
        .last()
        .unwrap()
        .parse()
        .unwrap()
}

/// Runs wrk, for a second unless `options` say otherwise. Gives the requests, all of which must have
/// been refused or none, and the report.
pub fn wrk_report(url: &str, options: &str, refused: bool) -> (u64, String) {
    let report = load(&format!("wrk -t1 -c64 -d1s {options} {url}"));
    let requests = number_before(&report, " requests in");
    let failed = report
        .split_once("3xx responses:")
        .map_or(0, |(_, rest)| rest.split_whitespace().next().unwrap().parse().unwrap());
    assert!(if refused { failed + 2 >= requests } else { failed == 0 }, "{report}");
    (requests, report)
}

pub fn wrk(subject: &Subject, path: &str, options: &str) -> u64 {
    wrk_report(&format!("http://{}{path}", local(subject.port)), options, false).0
}

pub fn h2load(options: &str) -> u64 {
    let report = load(&format!("h2load {options}"));
    assert!(report.contains("0 4xx, 0 5xx"), "{report}");
    number_before(&report, " succeeded")
}

pub fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// Measures each subject in turn, round after round. Prints the medians, and the median of the first
/// subject's ratio to the best other in the same round.
pub fn compare(subjects: &[Subject], unit: &str, measure: impl Fn(&Subject) -> f64) {
    compare_in(ROUNDS, subjects, unit, measure);
}

/// As [`compare`], for a measure that is too slow for so many rounds.
pub fn compare_in(rounds: usize, subjects: &[Subject], unit: &str, measure: impl Fn(&Subject) -> f64) {
    let rounds: Vec<Vec<f64>> = (0..=rounds).map(|_| subjects.iter().map(&measure).collect()).skip(1).collect();
    let medians: Vec<_> =
        (0..subjects.len()).map(|index| median(rounds.iter().map(|round| round[index]).collect())).collect();
    subjects.iter().zip(&medians).for_each(|(subject, value)| println!("  {:24}{value:9.1} {unit}", subject.name));
    let best = (1..subjects.len()).min_by(|&a, &b| medians[a].total_cmp(&medians[b])).unwrap();
    let ratios: Vec<_> = rounds.iter().map(|round| round[0] / round[best]).collect();
    let (least, most) = (ratios.iter().copied().fold(f64::MAX, f64::min), ratios.iter().copied().fold(0.0, f64::max));
    println!("  = {:.2} times {} (rounds: {least:.2} to {most:.2})", median(ratios), subjects[best].name);
}

/// Compares the CPU time that each takes for a request. `load` gives how many it made.
pub fn compare_cpu(subjects: &[Subject], load: impl Fn(&Subject) -> u64) {
    compare(subjects, "µs of CPU a request", |subject| {
        let before = subject.process.cpu_time();
        let requests = load(subject);
        (subject.process.cpu_time() - before) as f64 / 1000.0 / requests as f64
    });
}

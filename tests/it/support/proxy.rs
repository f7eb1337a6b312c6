//! The binary under test.

use std::{
    fs,
    net::{Ipv4Addr, SocketAddr},
    path::{Path, PathBuf},
    process::Command,
};

use tempfile::TempDir;

use super::{App, Message, Process, Signal, connect, connect_from, eventually, source};

pub const BINARY: &str = env!("CARGO_BIN_EXE_penstock");

/// For a test that is not about limits.
pub const NO_LIMIT: &str = "rule.all.limit = '1_000_000/s'";

pub const TRUST_LOOPBACK: &str = "client.trusted_proxies = '127.0.0.1'";

pub const TOKEN: &str = "the-admin-token";
pub const ADMIN: &str = "admin = { listen = '127.0.0.1:0', token = 'the-admin-token' }";

/// The binary, run in `folder`, keeping its state there, and with none of its variables set.
pub fn penstock(folder: &Path) -> Command {
    let mut command = Command::new(BINARY);
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_string_lossy().starts_with("PENSTOCK_")) {
        command.env_remove(name);
    }
    command.current_dir(folder).env("STATE_DIRECTORY", folder);
    command
}

/// A folder with a `penstock.toml` that listens on any port. `; ` separates lines of `config`.
pub fn folder_with(config: &str) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("penstock.toml"), whole(config)).unwrap();
    folder
}

pub fn whole(config: &str) -> String {
    let listen = if config.starts_with("listen") { "" } else { "listen = '127.0.0.1:0'\n" };
    format!("{listen}{}\n", config.replace("; ", "\n"))
}

/// Runs a file of `config/` with each `(from, to)` replaced, and an admin port.
pub fn recipe(name: &str, changes: &[(&str, String)]) -> Proxy {
    let text = fs::read_to_string(source(&format!("config/{name}.toml"))).unwrap();
    let text = changes.iter().fold(text, |text, (from, to)| text.replace(from, to));
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("penstock.toml"), format!("{ADMIN}\n{text}")).unwrap();
    fs::copy(source("config/api-pro-keys.txt"), folder.path().join("api-pro-keys.txt")).unwrap();
    Proxy::launch(penstock(folder.path()).args(["--listen", "127.0.0.1:0"]).env("API_KEY", "secret"), folder)
}

pub struct Proxy {
    pub process: Process,
    pub address: SocketAddr,
    pub folder: TempDir,
}

impl Proxy {
    pub fn start(config: &str) -> Self {
        Self::in_folder(folder_with(config))
    }

    pub fn before(app: &App, config: &str) -> Self {
        Self::start(&format!("upstream = '{}'; {config}", app.address))
    }

    pub fn in_folder(folder: TempDir) -> Self {
        Self::launch(&mut penstock(folder.path()), folder)
    }

    pub fn launch(command: &mut Command, folder: TempDir) -> Self {
        let mut proxy = Self { process: Process::spawn(command), address: ([0; 4], 0).into(), folder };
        eventually("it starts", || {
            proxy.process.output().contains("listening on http://") || proxy.process.has_exited()
        });
        proxy.address = proxy.logged_address("listening on http://");
        proxy
    }

    fn logged_address(&self, lead: &str) -> SocketAddr {
        let log = self.process.output();
        let (_, after) = log.split_once(lead).unwrap_or_else(|| panic!("it did not start:\n{log}"));
        let address: SocketAddr = after.split(['\n', '"']).next().unwrap().parse().unwrap();
        if address.ip().is_unspecified() { super::local(address.port()) } else { address }
    }

    pub fn tls_address(&self) -> SocketAddr {
        self.logged_address("listening on https://")
    }

    pub fn admin_address(&self) -> SocketAddr {
        self.logged_address("admin port on http://")
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn ask(&self, request: &str) -> Message {
        connect(self.address).ask(request)
    }

    pub fn status(&self, request: &str) -> u16 {
        self.ask(request).status()
    }

    pub fn status_from(&self, client: u8, request: &str) -> u16 {
        connect_from(client, self.address).ask(request).status()
    }

    /// How many of `count` requests in a row are not refused.
    pub fn passes(&self, count: usize, request: &str) -> usize {
        let mut wire = connect(self.address);
        (0..count).filter(|_| wire.ask(request).status() != 429).count()
    }

    pub fn api(&self, name: &str, body: &str) -> Message {
        let method = if name == "status" { "GET" } else { "POST" };
        connect(self.admin_address()).post(&format!("{method} /api/{name}\nAuthorization: Bearer {TOKEN}"), body)
    }

    pub fn ban(&self, address: Ipv4Addr) {
        assert_eq!(self.api("ban", &format!(r#"{{"address": "{address}", "for": "1h"}}"#)).status(), 200);
    }

    /// What a key has spent under a rule, and not got back.
    pub fn spent(&self, rule: &str, key: &str) -> u64 {
        let status =
            &self.api("inspect", &serde_json::json!({ "rule": rule, "key": key }).to_string()).json()["rules"][0];
        status["limit"].as_u64().unwrap() - status["remaining"].as_u64().unwrap()
    }

    /// A sample of `/metrics`, named without `penstock_` and with `'` for `"`.
    pub fn metric(&self, sample: &str) -> f64 {
        let (page, sample) = (
            connect(self.admin_address()).ask("GET /metrics").text(),
            format!("penstock_{} ", sample.replace('\'', "\"")),
        );
        page.lines()
            .find_map(|line| line.strip_prefix(&sample))
            .unwrap_or_else(|| panic!("no {sample} in {page}"))
            .parse()
            .unwrap()
    }

    /// Replaces the file in one step, and waits until it is in force.
    pub fn reload(&self, config: &str) {
        let reloads = || self.process.output().matches("reloaded").count();
        let before = reloads();
        fs::write(self.path("next"), whole(config)).unwrap();
        fs::rename(self.path("next"), self.path("penstock.toml")).unwrap();
        self.process.signal(Signal::HUP);
        eventually("it reloads", || reloads() > before);
    }

    /// Stops it with a signal, and gives its folder.
    pub fn stop(mut self, signal: Signal) -> TempDir {
        self.process.signal(signal);
        assert_eq!(self.process.wait().success(), signal != Signal::KILL);
        self.folder
    }
}

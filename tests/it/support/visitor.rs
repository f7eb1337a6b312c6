//! What a browser does, without one: pages with their assets, and the check page.

use std::{
    net::{Ipv4Addr, SocketAddr},
    sync::Mutex,
    time::{Duration, Instant},
};

use super::{Message, Wire, at_once, connect_as, pause};

pub const AS_BROWSER: &str = "Accept: text/html,application/xhtml+xml,*/*;q=0.8";

/// The connections that a browser has to one host.
const CONNECTIONS: usize = 6;

/// How long a visitor waits for an answer.
const GIVE_UP_AFTER: Duration = Duration::from_secs(12);

/// The body that a check page's form sends. `None` if it is another page.
pub fn form_in(page: &str) -> Option<String> {
    let (_, form) = page.split_once(r#"<form method="post" action="/.penstock/pass""#)?;
    let attribute = |input: &str, name: &str| {
        Some(input.split_once(&format!("{name}=\""))?.1.split_once('"')?.0.replace("&amp;", "&"))
    };
    let fields =
        form.split("<input").skip(1).filter_map(|input| attribute(input, "name").zip(attribute(input, "value")));
    Some(form_urlencoded::Serializer::new(String::new()).extend_pairs(fields).finish())
}

/// The header line that sends back the cookie which an answer sets.
pub fn cookie_from(answer: &Message) -> Option<String> {
    Some(format!("Cookie: {}", answer.header("set-cookie")?.split(';').next()?))
}

pub struct Visitor {
    pub address: Ipv4Addr,
    server: SocketAddr,
    /// The header line with its pass.
    pub cookie: Option<String>,
    pub checks_met: usize,
}

impl Visitor {
    pub fn new(address: Ipv4Addr, server: SocketAddr) -> Self {
        Self { address, server, cookie: None, checks_met: 0 }
    }

    fn connect(&self) -> Wire {
        let wire = connect_as(self.address, self.server);
        wire.0.get_ref().set_read_timeout(Some(GIVE_UP_AFTER)).unwrap();
        wire
    }

    fn get(&self, wire: &mut Wire, target: &str, accept: &str) -> Option<Message> {
        let cookie = self.cookie.as_ref().map(|cookie| format!("\n{cookie}")).unwrap_or_default();
        wire.try_ask(&format!("GET {target}\nHost: {}\n{accept}{cookie}", self.server)).ok()
    }

    /// Asks for a page, and goes through the check page if it meets that.
    pub fn open(&mut self, target: &str) -> Option<Message> {
        let mut wire = self.connect();
        let answer = self.get(&mut wire, target, AS_BROWSER)?;
        let Some(form) = form_in(&answer.text()) else { return Some(answer) };
        self.checks_met += 1;
        pause(1050);
        let redirect = wire.post("POST /.penstock/pass", form);
        self.cookie = cookie_from(&redirect);
        self.get(&mut wire, redirect.header("location")?, AS_BROWSER)
    }

    /// How long the home page and all of its assets take, with nothing cached. `None` if any fails.
    pub fn load_page(&mut self) -> Option<Duration> {
        let started = Instant::now();
        let page = self.open("/").filter(|page| page.status() == 200)?.text();
        let origin = format!("http://{}", self.server);
        let quoted = page.split(['"', '\'']).map(|text| text.strip_prefix(&origin).unwrap_or(text));
        let is_asset = |text: &&str| {
            let path = text.split('?').next().unwrap();
            path.starts_with('/') && [".css", ".js", ".png", ".woff2"].iter().any(|ending| path.ends_with(ending))
        };
        let assets: Vec<_> = quoted.filter(is_asset).collect();
        assert!(assets.len() >= 10, "{page}");
        let assets = Mutex::new(assets);
        let next = || assets.lock().unwrap().pop();
        let loaded = at_once(CONNECTIONS, |_| {
            let mut wire = self.connect();
            std::iter::from_fn(next)
                .all(|asset| self.get(&mut wire, asset, "Accept: */*").is_some_and(|answer| answer.status() == 200))
        });
        (!loaded.contains(&false)).then(|| started.elapsed())
    }

    /// Loads three pages, which on a quiet site makes it a regular.
    pub fn browse(&mut self) {
        for _ in 0..3 {
            self.load_page().unwrap();
        }
    }
}

//! `[upstream]` and `[route.NAME]`.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::IpAddr,
    path::PathBuf,
    sync::Arc,
};

use http::{HeaderName, HeaderValue, Uri, header, uri::Authority};
use rustls::{ClientConfig, pki_types::ServerName};

use super::{
    Listen, Queue, Streams, databases, fields,
    matcher::{RouteNames, header_name},
    node::{Node, Section},
    refusal::header_value,
    size,
    trust::Trust,
};
use crate::{
    algorithm::{MINUTE, SECOND, Span, in_words},
    request::{DEFAULT_ROUTE, KeyPart, KeySpec, Matcher, PathPattern, Selector, is_hop_by_hop},
};

#[derive(Clone, Debug)]
pub struct Route {
    pub selector: Selector,
    pub upstream: Upstream,
}

#[derive(Clone, Debug)]
pub struct Upstream {
    /// There is at least one.
    pub members: Vec<Member>,
    /// Present if any member is `https://`.
    pub tls: Option<Arc<ClientConfig>>,
    pub host_header: HostHeader,
    pub forwarded_headers: bool,
    /// Set on each request, or removed if the value is empty. The values are secrets.
    pub headers: Vec<(HeaderName, HeaderValue)>,
    pub max_body: Option<u64>,
    pub response_timeout: Span,
    pub concurrency: Option<Concurrency>,
    pub queue: usize,
    /// The longest time in the queue, and the longest wait for a pause to end.
    pub max_wait: Span,
    /// Who counts as one client in the queue.
    pub fair_by: KeySpec,
    /// Whether the queue shows the check page.
    pub challenge: bool,
    pub streams: Streams,
    pub obey_retry_after: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Concurrency {
    Fixed(usize),
    Auto,
}

/// One URL of an upstream.
#[derive(Clone, Debug, PartialEq)]
pub struct Member {
    pub endpoint: Endpoint,
    pub tls_name: Option<ServerName<'static>>,
    pub authority: HeaderValue,
    /// The URL's path, without a final slash.
    pub prefix: String,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Endpoint {
    Tcp { host: String, port: u16 },
    Unix(PathBuf),
}

#[derive(Clone, Debug)]
pub enum HostHeader {
    Client,
    Upstream,
    Named(HeaderValue),
}

impl Upstream {
    pub fn is_fair_by_address(&self) -> bool {
        self.fair_by.0 == [KeyPart::Ip]
    }
}

impl Route {
    fn new(selector: Selector, upstream: Upstream) -> Self {
        let confined = upstream.members.iter().any(|member| !member.prefix.is_empty());
        Self { selector: Selector { confined, ..selector }, upstream }
    }

    pub fn name(&self) -> &str {
        &self.selector.name
    }

    pub(super) fn queue(&self) -> Option<Queue> {
        let Upstream { concurrency, fair_by, challenge, .. } = &self.upstream;
        concurrency.map(|_| Queue { route: self.name().into(), fair_by: fair_by.clone(), challenge: *challenge })
    }
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let requests =
            Matcher { hosts: self.selector.hosts.clone(), paths: self.selector.paths.clone(), ..Matcher::default() };
        let members: Vec<_> = self.upstream.members.iter().map(ToString::to_string).collect();
        write!(f, "forwards {requests} to {}", members.join(" and "))?;
        match self.upstream.concurrency {
            Some(Concurrency::Fixed(count)) => write!(f, ", {count} at once")?,
            Some(Concurrency::Auto) => f.write_str(", as many at once as the app is found to take")?,
            None => {}
        }
        if !self.upstream.is_fair_by_address() {
            write!(f, ", shared fairly by {}", self.upstream.fair_by)?;
        }
        if self.upstream.streams == Streams::Hold {
            f.write_str(". Streams and slow readers count as the app's work until they end")?;
        }
        if self.upstream.challenge {
            f.write_str(". When it is busy, browsers without a pass get the check page")?;
        }
        if self.upstream.obey_retry_after {
            write!(f, ". It obeys Retry-After, and requests wait up to {} for that", in_words(self.upstream.max_wait))?;
        }
        for (name, value) in &self.upstream.headers {
            write!(f, ". It {} {name}", if value.is_empty() { "removes" } else { "sets" })?;
        }
        Ok(())
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let scheme = if self.tls_name.is_some() { "https" } else { "http" };
        match &self.endpoint {
            Endpoint::Tcp { .. } => {
                write!(f, "{scheme}://{}{}", self.authority.to_str().unwrap_or_default(), self.prefix)
            }
            Endpoint::Unix(path) => write!(f, "unix:{}", path.display()),
        }
    }
}

pub(super) fn names(file: &Section<'_>) -> RouteNames {
    let named = file.get("route").map(|routes| routes.entries()).unwrap_or_default();
    let mut names: RouteNames = named.iter().map(|route| route.name.into()).collect();
    if file.has("upstream") {
        names.insert(DEFAULT_ROUTE.into());
    }
    names
}

/// Each upstream as it is written, even with a mistake.
fn upstreams<'a>(file: &Section<'a>) -> impl Iterator<Item = Node<'a>> {
    let routes = file.get("route").map(|routes| routes.entries()).unwrap_or_default();
    routes.into_iter().filter_map(|route| route.child("upstream")).chain(file.get("upstream"))
}

pub(super) fn any_has_concurrency(file: &Section<'_>) -> bool {
    upstreams(file).any(|upstream| upstream.child("concurrency").is_some())
}

fn reject_unused_streams(file: &Section<'_>) {
    let rules = file.get("rule").map(|rules| rules.entries()).unwrap_or_default();
    if rules.iter().any(|rule| rule.child("app_time").is_some()) {
        return;
    }
    let without_places = upstreams(file).filter(|upstream| upstream.child("concurrency").is_none());
    for streams in without_places.filter_map(|upstream| upstream.child("streams")) {
        streams.reject("`streams` has an effect only with `concurrency` here, or with an `app_time` rule");
    }
}

/// `own` is where Penstock itself listens.
pub(super) fn read_all(file: &Section<'_>, own: &[Listen]) -> Vec<Route> {
    if names(file).is_empty() {
        file.reject("there is no upstream: add upstream = \"http://localhost:3000\" at the top, above any [heading]");
    }
    let trust = Trust::default();
    let mut routes = Vec::new();
    if let Some(node) = file.get("upstream")
        && let Some(upstream) = upstream(node, own, &trust)
    {
        routes.push((node, Route::new(Selector::default(), upstream)));
    }
    for node in file.get("route").map(|routes| routes.entries()).unwrap_or_default() {
        if let Some(route) = route(node, own, &trust) {
            routes.push((node, route));
        }
    }
    reject_duplicates(&routes);
    reject_unused_streams(file);
    routes.into_iter().map(|(_, route)| route).collect()
}

/// Rejects a route with the name of an earlier one, or with its host and path, since neither would
/// be more specific.
fn reject_duplicates(routes: &[(Node<'_>, Route)]) {
    /// Each item of a list, or `None` for a list that is no condition.
    fn each<T>(list: &[T]) -> Vec<Option<&T>> {
        if list.is_empty() { vec![None] } else { list.iter().map(Some).collect() }
    }
    let mut names = HashSet::new();
    let mut served = HashMap::<_, Vec<(Option<&PathPattern>, &str)>>::new();
    for (node, Route { selector, .. }) in routes {
        let name = selector.name.as_str();
        let mut earlier = names.replace(name);
        for host in each(&selector.hosts) {
            for path in each(&selector.paths) {
                let alike = served.entry((host, path.map(PathPattern::prefix))).or_default();
                match alike.iter().find(|(other, _)| *other == path) {
                    Some(&(_, other)) if other != name => earlier = earlier.or(Some(other)),
                    Some(_) => {}
                    None => alike.push((path, name)),
                }
            }
        }
        if let Some(other) = earlier {
            node.reject(format!("this has the name, or a host and path, of the route `{other}`: give it its own"));
        }
    }
}

fn route(node: Node<'_>, own: &[Listen], trust: &Trust) -> Option<Route> {
    let table = node.table(fields::ROUTE)?;
    let selector = Selector {
        hosts: table.read("host", |node| node.each(|item| item.parse())).unwrap_or_default(),
        paths: table.read("path", |node| node.each(|item| item.parse())).unwrap_or_default(),
        name: node.label()?,
        confined: false,
    };
    Some(Route::new(selector, upstream(table.need("upstream")?, own, trust)?))
}

fn upstream(node: Node<'_>, own: &[Listen], trust: &Trust) -> Option<Upstream> {
    let table = if node.is_table() { node.table(fields::UPSTREAM) } else { None };
    let field = |name| table.as_ref()?.get(name);
    let urls = table.as_ref().map_or(Some(node), |table| table.need("url"));
    let members = urls.and_then(|urls| urls.each(|url| url.with(|text| member(text, url, own))));
    let secure = members.iter().flatten().any(|member| member.tls_name.is_some());
    let obey_retry_after = field("obey_retry_after").and_then(|node| node.boolean()).unwrap_or(false);
    if let Some(table) = &table {
        if !table.has("concurrency") {
            table.forbid(&["queue", "fair_by", "challenge"], "there is a queue only with `concurrency`");
            if !obey_retry_after {
                table.forbid(&["max_wait"], "requests wait here only with `concurrency` or `obey_retry_after`");
            }
        }
        if !secure && members.is_some() {
            table.forbid(&["ca"], "no URL is https://");
        }
    }
    let max_body = |text: &str| {
        size::parse(text).ok_or("a size is written as \"100MB\" or \"512KiB\"; for no bound, leave `max_body` out")
    };
    Some(Upstream {
        tls: if secure { trust.client(node, field("ca"), None) } else { None },
        host_header: field("host_header").and_then(|node| node.with(host_header)).unwrap_or(HostHeader::Client),
        forwarded_headers: field("forwarded_headers").and_then(|node| node.boolean()).unwrap_or(true),
        headers: field("headers").map(request_headers).unwrap_or_default(),
        max_body: field("max_body").and_then(|node| node.with(max_body)),
        response_timeout: field("response_timeout").and_then(|node| node.positive_span()).unwrap_or(MINUTE),
        concurrency: field("concurrency").and_then(|node| node.with(concurrency)),
        queue: field("queue").and_then(|node| node.integer(0..=100_000)).unwrap_or(1000),
        max_wait: field("max_wait").and_then(|node| node.span()).unwrap_or(10 * SECOND),
        fair_by: field("fair_by").and_then(databases::key).unwrap_or(KeySpec(vec![KeyPart::Ip])),
        challenge: field("challenge").and_then(|node| node.boolean()).unwrap_or(false),
        streams: field("streams")
            .and_then(|node| node.choice(&[("release", Streams::Release), ("hold", Streams::Hold)]))
            .unwrap_or(Streams::Release),
        obey_retry_after,
        members: members?,
    })
}

fn request_headers(node: Node<'_>) -> Vec<(HeaderName, HeaderValue)> {
    if node
        .require(node.is_table(), "`headers` is a table, such as { Authorization = \"Bearer ${API_KEY}\" }")
        .is_none()
    {
        return Vec::new();
    }
    let mut names = HashSet::new();
    let read = |entry: Node<'_>| {
        let name = entry.check(header_name(entry.name))?;
        entry.require(name != header::HOST, "the app's Host is set by `host_header`")?;
        let is_framing = is_hop_by_hop(name.as_str()) || name == header::CONTENT_LENGTH || name == header::EXPECT;
        entry.require(!is_framing, "this header belongs to the connection, so Penstock writes it itself")?;
        entry.require(names.insert(name.clone()), "this header is set twice, in different letter cases")?;
        let mut value = header_value(entry)?;
        entry.require(!entry.has_empty_variable(), "a variable in it is empty. To remove a header, write \"\"")?;
        value.set_sensitive(true);
        Some((name, value))
    };
    node.entries().into_iter().filter_map(read).collect()
}

fn concurrency(text: &str) -> Result<Concurrency, &'static str> {
    match text.replace('_', "").parse() {
        Ok(count @ 1..=1_000_000) => Ok(Concurrency::Fixed(count)),
        _ if text.eq_ignore_ascii_case("auto") => Ok(Concurrency::Auto),
        _ => Err("`concurrency` is a whole number from 1 to 1000000, or \"auto\""),
    }
}

fn host_header(text: &str) -> Result<HostHeader, &'static str> {
    const FORMS: &str = "`host_header` is \"client\", \"upstream\" or a host name";
    match text.to_ascii_lowercase().as_str() {
        "client" => Ok(HostHeader::Client),
        "upstream" => Ok(HostHeader::Upstream),
        "true" | "false" => Err(FORMS),
        _ => (text.parse::<Authority>().ok().and_then(|_| text.parse().ok()).map(HostHeader::Named)).ok_or(FORMS),
    }
}

fn member(text: &str, node: Node<'_>, own: &[Listen]) -> Result<Member, &'static str> {
    const FORMS: &str =
        "an upstream is http://host:port, https://host, host:port or unix:/path, with no user, query or fragment";
    if let Some(path) = text.strip_prefix("unix:") {
        let endpoint = Endpoint::Unix(node.source.resolve(path.strip_prefix("//").unwrap_or(path)));
        return Ok(Member {
            endpoint,
            tls_name: None,
            authority: HeaderValue::from_static("localhost"),
            prefix: String::new(),
        });
    }
    let uri: Uri =
        if text.contains("://") { text.parse() } else { format!("http://{text}").parse() }.map_err(|_| FORMS)?;
    let authority = uri.authority().filter(|_| !text.contains(['@', '?', '#'])).ok_or(FORMS)?;
    let host = authority.host().trim_matches(['[', ']']);
    let secure = match uri.scheme_str().map(str::to_ascii_lowercase).as_deref() {
        Some("http") if !host.is_empty() && host.parse::<u32>().is_err() => false,
        Some("https") => true,
        _ => return Err(FORMS),
    };
    let port = match authority.port_u16() {
        None if authority.as_str() == authority.host() => {
            if secure {
                443
            } else {
                80
            }
        }
        port => port.filter(|&port| port > 0).ok_or("a port is a number from 1 to 65535")?,
    };
    let address = if host.eq_ignore_ascii_case("localhost") { Ok(IpAddr::from([127, 0, 0, 1])) } else { host.parse() };
    if address.is_ok_and(|address| own.iter().any(|listen| listen.is_reached_by(address, port))) {
        return Err(
            "this is Penstock's own address, so requests would go round for ever: change the upstream or `listen`",
        );
    }
    Ok(Member {
        endpoint: Endpoint::Tcp { host: host.into(), port },
        tls_name: secure.then(|| ServerName::try_from(host.to_owned())).transpose().map_err(|_| FORMS)?,
        authority: authority.as_str().parse().map_err(|_| FORMS)?,
        prefix: uri.path().trim_end_matches('/').into(),
    })
}

//! Every key of the file, once: for finding unknown keys, and for the JSON Schema.

use Type::{Boolean, Choice, Either, Integer, List, Named, Table, Text};

pub(super) struct Field {
    pub name: &'static str,
    pub kind: Type,
    pub help: &'static str,
}

pub(super) enum Type {
    Text,
    Integer,
    Boolean,
    Choice(&'static [&'static str]),
    /// A list, or one of its items alone.
    List(&'static Type),
    Table(&'static [Field]),
    /// A table whose names the user chooses.
    Named(&'static Type),
    Either(&'static Type, &'static Type),
}

const fn field(name: &'static str, kind: Type, help: &'static str) -> Field {
    Field { name, kind, help }
}

/// Where a key goes, if it has one usual place.
pub(super) fn home_of(name: &str) -> Option<&'static str> {
    let is_in = |fields: &[Field]| fields.iter().any(|field| field.name == name);
    if is_in(UPSTREAM) && is_in(RULE) {
        return Some("under [upstream], with the app's address there as `url`, or else under a [rule.NAME] heading");
    }
    let homes = [
        (FILE, "at the top of the file, above any [heading]"),
        (MATCHER, "in a rule's `match = { … }`"),
        (RULE, "under a [rule.NAME] heading"),
        (CLIENT, "under [client]"),
        (UPSTREAM, "under [upstream]"),
        (STORE, "under [store]"),
        (CHALLENGE, "under [challenge]"),
    ];
    homes.into_iter().find(|(fields, _)| is_in(fields)).map(|(_, home)| home)
}

const TEXTS: Type = List(&Text);
const LISTEN: Type = List(&Either(&Text, &Integer));
const URL_OR_TABLE: Type = Either(&TEXTS, &Table(UPSTREAM));

pub(super) const FILE: &[Field] = &[
    field("listen", LISTEN, "Addresses to serve plain HTTP on. Default \":8080\": all interfaces."),
    field("threads", Integer, "Serving threads. Default: the CPUs that the process may use."),
    field(
        "max_memory",
        Either(&Text, &Integer),
        "Such as \"256MB\". Default: three quarters of the container's limit, or else half the machine's memory.",
    ),
    field("max_connections", Integer, "Client connections in all. Default 10000, lowered to fit the descriptor limit."),
    field(
        "max_connections_per_ip",
        Integer,
        "Connections for one address, once 80% of the total is in use. Default 256.",
    ),
    field("upstream", URL_OR_TABLE, "The app: a URL, or a table. Optional if there are routes."),
    field("route", Named(&Table(ROUTE)), "Further upstreams, chosen by host and path."),
    field("tls", Table(TLS), "HTTPS and HTTP/2."),
    field("client", Table(CLIENT), "How a request's client is found."),
    field("rule", Named(&Table(RULE)), "Limits. Every rule that matches a request applies."),
    field("refusal", Table(REFUSAL), "The answer to a refused request."),
    field("challenge", Table(CHALLENGE), "The check page, and the passes that it gives."),
    field("store", Table(STORE), "Where counts and bans are kept."),
    field("timeouts", Table(TIMEOUTS), "How long Penstock waits."),
    field("admin", Table(ADMIN), "Health, metrics, the API and the dashboard. Off by default."),
    field("log", Table(LOG), "What is logged, and how."),
];

pub(super) const UPSTREAM: &[Field] = &[
    field("url", TEXTS, "http://, https://, unix:/path or host:port. A path is prefixed. A list is balanced."),
    field("host_header", Text, "The Host that the app sees: \"client\" (default), \"upstream\" or a name."),
    field("forwarded_headers", Boolean, "Whether to add X-Forwarded-* and X-Real-IP. Default true."),
    field("headers", Named(&Text), "Headers to set on each request, such as credentials. An empty value removes one."),
    field("ca", Text, "A PEM file of extra roots for https://."),
    field("max_body", Either(&Text, &Integer), "The largest request body, such as \"100MB\". Default: none."),
    field("response_timeout", Text, "From the end of the request to the response head. Default \"60s\"."),
    field(
        "concurrency",
        Either(&Integer, &Choice(&["auto"])),
        "Requests that the app gets at once, or \"auto\"; the rest queue fairly. Default: none.",
    ),
    field("queue", Integer, "The size of that queue. Default 1000."),
    field("max_wait", Text, "The longest time in that queue, and the longest wait for a pause. Default \"10s\"."),
    field("fair_by", TEXTS, "Any key: who counts as one client in that queue. Default \"ip\"."),
    field("challenge", Boolean, "Give browsers that wait or are shed the check page. Default false."),
    field(
        "streams",
        Choice(&["release", "hold"]),
        "Whether streams and slow readers free their place early. Default \"release\".",
    ),
    field("obey_retry_after", Boolean, "Send nothing for as long as a 429 or 503 from it asks. Default false."),
];

pub(super) const ROUTE: &[Field] = &[
    field("host", TEXTS, "Hosts that this route serves, such as \"*.example.com\"."),
    field("path", TEXTS, "Paths that this route serves."),
    field("upstream", URL_OR_TABLE, "A URL, or a table like [upstream]. It inherits nothing."),
];

pub(super) const TLS: &[Field] = &[
    field("listen", LISTEN, "Addresses to serve HTTPS on. Default \":8443\"."),
    field("certificates", List(&Table(CERTIFICATE)), "Chosen by SNI. The first is the fallback."),
    field(
        "redirect",
        Either(&Boolean, &Integer),
        "The plain port answers 308 to port 443, or to this port. Default false.",
    ),
];

pub(super) const CERTIFICATE: &[Field] = &[
    field("cert", Text, "A PEM file with the certificate and its chain."),
    field("key", Text, "A PEM file with the private key. Default: the `cert` file."),
];

pub(super) const CLIENT: &[Field] = &[
    field("trusted_proxies", TEXTS, "Peers whose `ip_header` is believed. Default: none."),
    field("ip_header", Text, "The header in which proxies name the client. Default \"X-Forwarded-For\"."),
    field("proxy_protocol", Boolean, "Accept PROXY v1 and v2 from trusted proxies. Default false."),
    field("ipv6_prefix", Integer, "The IPv6 prefix that counts as one client. Default 64."),
    field("exempt", TEXTS, "Clients to which no rule applies."),
    field("databases", TEXTS, "Files in MaxMind's .mmdb format, which give `asn` and `country`."),
];

pub(super) const RULE: &[Field] = &[
    field("match", List(&Table(MATCHER)), "The requests that the rule is about. Default: all."),
    field("except", List(&Table(MATCHER)), "Requests that it leaves out."),
    field(
        "key",
        TEXTS,
        "ip (default), ip/24, asn, country, header:NAME, cookie:NAME, query:NAME, bearer, host, path or global.",
    ),
    field("on_missing_key", Choice(&["ip", "skip", "refuse"]), "What to do without the key. Default \"ip\"."),
    field("limit", Text, "A rate, such as \"100/min\" or \"5/15min\"."),
    field("concurrency", Integer, "Requests in flight for each key."),
    field("app_time", Text, "A budget of the app's time, such as \"10s/min\"."),
    field("bandwidth", Text, "A speed for each key's bodies and WebSockets, such as \"1MB/s\"."),
    field("deny", Boolean, "Answer 403."),
    field(
        "algorithm",
        Choice(&["token-bucket", "leaky-bucket", "fixed-window", "sliding-window"]),
        "Default: a token bucket, or a sliding window for periods over a minute.",
    ),
    field(
        "burst",
        Either(&Integer, &Text),
        "A token bucket's size, by default the limit's count. For `bandwidth`, such as \"1MB\".",
    ),
    field("quantum", Integer, "Tokens arrive this many at a time. Default 1."),
    field("max_wait", Text, "Hold a request up to this long instead of refusing it."),
    field("queue", Integer, "The same as `max_wait`, as a number of intervals."),
    field("cost", Either(&Integer, &Named(&Integer)), "One number, or numbers by path. Default 1."),
    field("cost_header", Text, "A header in which the app's answer states the real cost."),
    field("cost_field", TEXTS, "A field of the app's JSON that states the real cost, or a list to sum."),
    field(
        "count_status",
        List(&Either(&Integer, &Text)),
        "Count only these answers; \"4xx\" is a class. Default: all.",
    ),
    field("ban_for", Text, "After a refusal, refuse the key on this rule for so long."),
    field(
        "ban_scope",
        Choice(&["rule", "site"]),
        "\"site\" also refuses every request from the address. Default \"rule\".",
    ),
    field(
        "challenge",
        Boolean,
        "Refuse browsers with the check page, and count those with a pass apart. Default false.",
    ),
    field("quota_headers", Choice(&["x-ratelimit", "none"]), "Send X-RateLimit-Limit, -Remaining and -Reset."),
    field("tier", Named(&Table(TIER)), "Other numbers for listed keys."),
    field("dry_run", Boolean, "Decide, log and count, and affect nothing. Default false."),
    field("refusal", Table(REFUSAL), "Overrides [refusal], field by field."),
];

pub(super) const TIER: &[Field] = &[
    field("keys", TEXTS, "Values, \"sha256:HEX\" of a value, addresses, ranges, or \"file:PATH\"."),
    field("limit", Text, "A rate, or \"unlimited\"."),
    field("burst", Integer, "The tier's own burst. Default: its limit's count."),
];

pub(super) const MATCHER: &[Field] = &[
    field("path", TEXTS, "A path and all beneath it. `*`, `**` and a final `$` are special."),
    field("method", TEXTS, "GET covers HEAD."),
    field("host", TEXTS, "A name, or \"*.example.com\"."),
    field("ip", TEXTS, "Addresses, ranges, \"private\" or \"file:PATH\"."),
    field("asn", List(&Either(&Integer, &Text)), "Autonomous systems, such as 64496. Needs `databases` in [client]."),
    field("country", TEXTS, "Two-letter codes, such as \"DE\". Needs `databases` in [client]."),
    field("header", Named(&TEXTS), "Header values, with `*` as a wildcard."),
    field("query", Named(&TEXTS), "Query parameter values, with `*` as a wildcard."),
    field("route", TEXTS, "Names of routes. [upstream] is \"default\"."),
];

pub(super) const REFUSAL: &[Field] = &[
    field("status", Integer, "Default 429."),
    field("body", Text, "May hold {retry_after}, {retry_in} and {rule}. Default: by Accept."),
    field("body_file", Text, "A file that holds the body."),
    field("content_type", Text, "The body's type. Default: by the file's extension, else plain text."),
    field("headers", Named(&Text), "Further headers."),
    field("cors_origins", TEXTS, "Origins that may read Penstock's own answers, or \"*\"."),
];

pub(super) const CHALLENGE: &[Field] = &[
    field("lasts", Text, "How long a pass is good for. Default \"1day\"."),
    field("per_address", Text, "The passes that one address can get. Default \"50/day\"."),
    field("secret", Text, "What passes are signed with. Default: made once, and kept in the state file or Redis."),
    field("page", Text, "An HTML file in which {form} stands for the form. Default: built in."),
];

pub(super) const STORE: &[Field] = &[
    field("max_keys", Integer, "The most keys that a rule remembers. Default 1000000, lowered to fit `max_memory`."),
    field("file", Either(&Text, &Boolean), "The state file, or false to keep nothing across restarts."),
    field("redis", Text, "redis://, rediss://, redis+cluster:// or redis+sentinel://. Instead of `file`."),
    field("prefix", Text, "What Redis keys start with. Default \"penstock\"."),
    field("timeout", Text, "The longest wait for a reply from Redis. Default \"100ms\"."),
    field("on_error", Choice(&["local", "allow", "refuse"]), "What to do while Redis fails. Default \"local\"."),
    field("ca", Text, "A PEM file of extra roots for rediss://."),
    field("cert", Text, "A PEM file with the certificate to show a Redis that asks for one."),
    field("key", Text, "A PEM file with that certificate's key, unless `cert` holds both."),
];

pub(super) const TIMEOUTS: &[Field] = &[
    field("header", Text, "For the TLS handshake and a request's head. Default \"10s\"."),
    field("idle", Text, "Between requests on a connection. Default \"75s\", and \"16min\" for a trusted proxy."),
    field("stall", Text, "For a client that will not send or take body bytes. Default \"60s\"."),
    field("connect", Text, "For connecting to an upstream. Default \"5s\"."),
    field("shutdown", Text, "For draining on SIGTERM or SIGINT. Default \"8s\"."),
];

pub(super) const ADMIN: &[Field] = &[
    field("listen", Either(&Text, &Integer), "Default \"127.0.0.1:9090\"."),
    field("token", Text, "Without one, only /healthz, /readyz and /metrics exist."),
];

pub(super) const LOG: &[Field] = &[
    field("level", Choice(&["error", "warn", "info", "debug"]), "Default \"info\"."),
    field("format", Choice(&["text", "json"]), "For both logs. Default \"text\"."),
    field("access", Text, "\"stdout\" or a path. Default: no access log."),
];

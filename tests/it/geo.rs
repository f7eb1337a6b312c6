//! `asn` and `country`, and crawlers' published ranges.
//!
//! The databases in `fixtures/geo` were written with PyPI's mmdb-writer, and have made-up data:
//!
//! | Range | `asn.mmdb` | `country.mmdb` | `flat.mmdb`, IPv4 only |
//! |---|---|---|---|
//! | 192.0.2.0/24 | 64496 | DE, for the first half | AS64496, DE |
//! | 198.51.100.0/24 | 64497 | FR | AS64497, FR |
//! | 2001:db8::/32 | 64496 | | |

use std::fs;

use tempfile::TempDir;

use crate::support::*;

fn folder(upstream: &str, databases: &[&str], rules: &str) -> TempDir {
    let files: Vec<_> = databases.iter().map(|name| source(&format!("tests/it/fixtures/geo/{name}.mmdb"))).collect();
    folder_with(&format!("upstream = '{upstream}'; {TRUST_LOOPBACK}; client.databases = {files:?}; {rules}"))
}

fn status(proxy: &Proxy, client: &str, path: &str) -> u16 {
    proxy.status(&format!("GET {path}\nX-Forwarded-For: {client}"))
}

fn mistake_in(folder: &TempDir) -> String {
    let output = penstock(folder.path()).arg("check").output().unwrap();
    assert_eq!(output.status.code(), Some(2), "{}", both_outputs(&output));
    both_outputs(&output)
}

#[test]
fn they_are_keys_and_matchers_in_either_layout() {
    let app = App::start();
    let rules = "rule.provider = { match.path = '/asn', key = 'asn', limit = '1/day' }; \
        rule.land = { match.path = '/country', key = 'country', limit = '1/day', on_missing_key = 'skip' }; \
        rule.listed = { match = { path = '/listed', asn = [64497, 'as64511'] }, deny = true }; \
        rule.abroad = { match.path = '/home', except.country = 'de', deny = true }";
    for databases in [&["asn", "country"][..], &["flat"]] {
        let proxy = Proxy::in_folder(folder(&app.address.to_string(), databases, &format!("{ADMIN}; {rules}")));
        // No database knows the last two, which so are counted by their addresses, or skipped.
        let clients = ["192.0.2.1", "192.0.2.2", "198.51.100.1", "203.0.113.1", "2001:db9::1"];
        let statuses = |path| clients.map(|client| status(&proxy, client, path));
        assert_eq!(statuses("/asn"), [200, 429, 200, 200, 200]);
        assert_eq!(statuses("/asn"), [429; 5]);
        assert_eq!(statuses("/country"), [200, 429, 200, 200, 200]);
        assert_eq!(statuses("/country"), [429, 429, 429, 200, 200]);
        assert_eq!(statuses("/listed"), [200, 200, 403, 200, 200]);
        assert_eq!(statuses("/home"), [200, 200, 403, 403, 403]);
        assert_eq!(status(&proxy, "2001:db8::1", "/asn"), if databases.len() == 2 { 429 } else { 200 });

        assert_eq!(proxy.api("status", "").json()["rules"][0]["most_refused"][0]["key"], "AS64496");
        assert_eq!(proxy.api("reset", r#"{"key": "64496"}"#).json()["rules"][0], "provider");
        assert_eq!(proxy.api("reset", r#"{"key": "de"}"#).json()["rules"][0], "land");
        let explained = run(penstock(proxy.folder.path()).args(["explain", "--from", "198.51.100.1", "/"]));
        assert!(explained.contains("From    AS64497, FR"), "{explained}");
    }
}

#[test]
fn a_database_that_is_broken_or_lacks_the_field_is_an_error_that_says_so() {
    let by_asn = "rule.a = { key = 'asn', limit = '1/s' }";
    let by_country = "rule.a = { match.country = 'DE', deny = true }";
    for (databases, rule, message) in [
        (["country"], by_asn, "none of the `databases` has the field `asn`"),
        (["asn"], by_country, "none of the `databases` has the field `country`"),
        (["neither"], by_asn, "neither.mmdb has no `asn` and no `country`"),
        (["absent"], by_asn, "cannot read"),
        (["country"], "rule.a = { match.country = 'UK', deny = true }", "\"GB\""),
    ] {
        let mistake = mistake_in(&folder("app:80", &databases, rule));
        assert!(mistake.contains(message), "{mistake}");
        assert_eq!(mistake.matches("error:").count(), 1, "{mistake}");
    }
    assert!(mistake_in(&folder_with(&format!("upstream = 'app:80'; {by_asn}"))).contains("`asn` needs a database"));

    let whole = fs::read(source("tests/it/fixtures/geo/asn.mmdb")).unwrap();
    let mut damaged = whole.clone();
    damaged[600..900].fill(0xff);
    for bytes in [&b""[..], b"network,asn\n", &whole[..whole.len() / 2], &whole[whole.len() / 2..], &damaged] {
        let folder = folder_with(&format!("upstream = 'app:80'; client.databases = 'asn.mmdb'; {by_asn}"));
        fs::write(folder.path().join("asn.mmdb"), bytes).unwrap();
        let mistake = mistake_in(&folder);
        assert!(mistake.contains("asn.mmdb is broken"), "{mistake}");
    }
}

#[test]
fn an_address_list_reads_a_crawlers_published_ranges() {
    let app = App::start();
    let folder = folder_with(&format!(
        "upstream = '{}'; {TRUST_LOOPBACK}; client.exempt = 'file:bot.json'; rule.all.deny = true",
        app.address
    ));
    let write = |json: &str| fs::write(folder.path().join("bot.json"), json).unwrap();
    for (json, message) in [
        (r#"{"prefixes": [{"ip_prefix": "192.0.2.0/24"}]}"#, "bot.json: it is not a crawler's ranges"),
        (r#"{"prefixes": [{"ipv4Prefix": "192.0.2.0/24"}"#, "bot.json: it is not a crawler's ranges"),
        (r#"{"prefixes": [{"ipv4Prefix": "192.0.2/24"}]}"#, "bot.json: `192.0.2/24` is not an address"),
    ] {
        write(json);
        assert!(mistake_in(&folder).contains(message), "{json}");
    }
    write(
        "\u{feff}{\r\n \"creationTime\": \"2026-01-01T00:00:00.000000\",\r\n \"prefixes\": [\r\n  \
         {\"ipv6Prefix\": \"2001:db8:1::/64\"},\r\n  {\"ipv4Prefix\": \"192.0.2.0/27\", \"service\": \"x\"}\r\n ]\r\n}",
    );
    let proxy = Proxy::in_folder(folder);
    let statuses = ["192.0.2.31", "2001:db8:1::9", "192.0.2.32"].map(|client| status(&proxy, client, "/"));
    assert_eq!(statuses, [200, 200, 403]);
    assert!(proxy.process.output().contains("`exempt` has 2 entries"));
}

//! Redirects that name the upstream as Penstock reaches it, and not as the client does.

use http::{HeaderValue, uri::Authority};

use crate::config::{HostHeader, Member, Upstream};

/// A `Location` for the client, if the app's names a member's address or path prefix.
pub fn rewrite_location(value: &HeaderValue, upstream: &Upstream, host: Option<&HeaderValue>) -> Option<HeaderValue> {
    HeaderValue::try_from(rewrite(str::from_utf8(value.as_bytes()).ok()?, upstream, host)?).ok()
}

/// The same for a `Refresh`, such as `5; url=/next`.
pub fn rewrite_refresh(value: &HeaderValue, upstream: &Upstream, host: Option<&HeaderValue>) -> Option<HeaderValue> {
    let value = str::from_utf8(value.as_bytes()).ok()?;
    let (lead, url) = value.split_at(value.to_ascii_lowercase().find("url=")? + "url=".len());
    HeaderValue::try_from(lead.to_owned() + &rewrite(url, upstream, host)?).ok()
}

/// `host` is the client's own `Host`.
fn rewrite(url: &str, upstream: &Upstream, host: Option<&HeaderValue>) -> Option<String> {
    let (origin, path) = Origin::split(url)?;
    upstream.members.iter().find_map(|member| {
        let rest =
            path.strip_prefix(&member.prefix).filter(|rest| rest.is_empty() || rest.starts_with(['/', '?', '#']))?;
        match &origin {
            Some(origin) if host.is_some_and(|host| origin.is_named_by(host)) => {
                // The app has used the client's own name for the site, and perhaps chosen the scheme.
                (!member.prefix.is_empty()).then(|| format!("{}{}", &url[..url.len() - path.len()], rooted(rest)))
            }
            Some(origin) => origin.is_of(member, &upstream.host_header).then(|| relative(rest)),
            None => (!member.prefix.is_empty()).then(|| relative(rest)),
        }
    })
}

fn rooted(rest: &str) -> String {
    if rest.starts_with('/') { rest.into() } else { format!("/{rest}") }
}

/// A reference to a path on the site that the client asked. It holds whatever scheme and port it used.
fn relative(rest: &str) -> String {
    let path = rooted(rest);
    // A browser reads `//a` and `/\a` as the site `a`, and leaves out tabs first.
    if path[1..].starts_with(['/', '\\', '\t']) { format!("/.{path}") } else { path }
}

struct Origin {
    /// `None` for a URL that starts with `//`.
    is_https: Option<bool>,
    authority: Authority,
}

impl Origin {
    /// A URL's origin, if it has one, and all that follows. `None` unless it is HTTP or starts at the root.
    fn split(url: &str) -> Option<(Option<Self>, &str)> {
        let Some((scheme, rest)) = url.split_once("//").filter(|(scheme, _)| !scheme.starts_with('/')) else {
            return url.starts_with('/').then_some((None, url));
        };
        let is_https = match scheme.to_ascii_lowercase().as_str() {
            "" => None,
            "http:" => Some(false),
            "https:" => Some(true),
            _ => return None,
        };
        let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
        Some((Some(Self { is_https, authority: authority.parse().ok()? }), path))
    }

    fn is_named_by(&self, host: &HeaderValue) -> bool {
        let default_port = if self.is_https == Some(true) { 443 } else { 80 };
        let port = |authority: &Authority| authority.port_u16().unwrap_or(default_port);
        Authority::try_from(host.as_bytes()).is_ok_and(|host| {
            host.host().eq_ignore_ascii_case(self.authority.host()) && port(&host) == port(&self.authority)
        })
    }

    /// Whether it is the member's, by its own address or by the name that it is told it has.
    fn is_of(&self, member: &Member, host_header: &HostHeader) -> bool {
        let is_told = matches!(host_header, HostHeader::Named(name) if self.is_named_by(name));
        self.is_https.is_none_or(|is_https| is_https == member.tls_name.is_some())
            && (is_told || self.is_named_by(&member.authority))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config;

    fn rewritten(upstream: &str, location: &str) -> Option<String> {
        let config = config::Origin::Text(format!("upstream = {upstream}\nrule.a.limit = '1/s'")).load(&[]).unwrap();
        rewrite(location, &config.routes[0].upstream, Some(&HeaderValue::from_static("example.com")))
    }

    #[test]
    fn the_upstreams_address_is_taken_out() {
        for (location, expected) in [
            ("http://app:8000/a?b#c", Some("/a?b#c")),
            ("HTTP://APP:8000", Some("/")),
            ("//app:8000?a", Some("/?a")),
            ("http://other/a", Some("/a")),
            ("http://other:80/a", Some("/a")),
            ("http://app:8000//evil.example", Some("/.//evil.example")),
            ("http://app:8000/\\evil.example", Some("/./\\evil.example")),
            ("http://app:80001/a", None),
            ("http://app/a", None),
            ("https://app:8000/a", None),
            ("https://example.com/a", None),
            ("/a?next=http://app:8000/", None),
            ("a//b", None),
        ] {
            assert_eq!(rewritten("['app:8000', 'other:80']", location).as_deref(), expected, "{location}");
        }
    }

    #[test]
    fn the_upstreams_prefix_is_taken_out() {
        for (location, expected) in [
            ("http://app/base/a", Some("/a")),
            ("/base/a//b", Some("/a//b")),
            ("/base?a", Some("/?a")),
            ("/base//evil.example", Some("/.//evil.example")),
            ("https://example.com/base/a", Some("https://example.com/a")),
            ("/basement", None),
            ("http://app/other", None),
            ("http://elsewhere.example/base/a", None),
        ] {
            assert_eq!(rewritten("'http://app/base'", location).as_deref(), expected, "{location}");
        }
    }

    #[test]
    fn the_name_that_the_app_is_told_is_its_own_unless_the_client_used_it() {
        assert_eq!(rewritten("{ url = 'app:80', host_header = 'inner' }", "http://inner/a").as_deref(), Some("/a"));
        assert_eq!(rewritten("'http://example.com'", "http://example.com/a"), None);
    }
}

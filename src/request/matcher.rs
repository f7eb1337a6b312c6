//! Which requests a rule is about.

use std::{fmt, iter::once};

use http::{HeaderName, Method};

use super::{
    AddressSet, Asn, Country, Facts, HostPattern, PathPattern, ValuePatterns,
    input::{self, Likeness},
};

/// What to do where a request can be read in several ways.
#[derive(Clone, Copy, PartialEq)]
pub enum Quantifier {
    /// One reading is enough: for `match`.
    Any,
    /// Every reading must agree: for `except`.
    All,
}

impl Quantifier {
    /// Never holds of nothing.
    fn over<T>(self, readings: impl Iterator<Item = T>, test: impl FnMut(T) -> bool) -> bool {
        let mut results = readings.map(test);
        match self {
            Self::Any => results.any(|held| held),
            Self::All => results.next() == Some(true) && results.all(|held| held),
        }
    }

    /// As [`Self::over`], where each value is found under some spelling of a name. To an app that
    /// takes none of the odd spellings the name may be missing, which is a reading too.
    fn over_named<T>(self, values: impl Iterator<Item = (Likeness, T)>, test: impl FnMut(T) -> bool) -> bool {
        let mut is_surely_there = false;
        let values = values.map(|(likeness, value)| {
            is_surely_there |= likeness == Likeness::Same;
            value
        });
        self.over(values, test) && (self == Self::Any || is_surely_there)
    }
}

/// Conditions that must all hold. An empty list is no condition; otherwise any entry may hold.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Matcher {
    pub paths: Vec<PathPattern>,
    pub methods: Vec<Method>,
    pub hosts: Vec<HostPattern>,
    pub addresses: Option<AddressSet>,
    pub asns: Vec<Asn>,
    pub countries: Vec<Country>,
    pub headers: Vec<(HeaderName, ValuePatterns)>,
    pub queries: Vec<(String, ValuePatterns)>,
    pub routes: Vec<String>,
}

impl Matcher {
    /// The name of the first field that does not hold, or `None` if the matcher does.
    pub fn mismatch(&self, facts: &Facts<'_>, how: Quantifier) -> Option<&'static str> {
        let path = |reading: &str| self.paths.iter().any(|path| path.matches(reading, how == Quantifier::Any));
        let header = |(name, patterns): &(HeaderName, ValuePatterns)| {
            how.over_named(input::header(facts.headers, name), |line| {
                patterns.matches(&String::from_utf8_lossy(line.as_bytes()))
            })
        };
        let methods = || once(facts.method.as_str().into()).chain(facts.method_overrides());
        let address = |set: &AddressSet| {
            facts
                .client
                .is_some_and(|client| set.contains(client.address) && !(client.obscured && how == Quantifier::All))
        };
        if !self.paths.is_empty() && !how.over(facts.path.iter(), path) {
            Some("path")
        } else if !self.methods.is_empty() && !how.over(methods(), |method| self.covers(&method)) {
            Some("method")
        } else if !self.hosts.is_empty() && !self.hosts.iter().any(|host| host.matches(&facts.host)) {
            Some("host")
        } else if !self.addresses.iter().all(address) {
            Some("ip")
        } else if !self.asns.is_empty() && !facts.geo.asn.is_some_and(|asn| self.asns.contains(&asn)) {
            Some("asn")
        } else if !self.countries.is_empty()
            && !facts.geo.country.is_some_and(|country| self.countries.contains(&country))
        {
            Some("country")
        } else if !self.headers.iter().all(header) {
            Some("header")
        } else if !self
            .queries
            .iter()
            .all(|(name, patterns)| how.over_named(facts.query(name), |found| patterns.matches(&found)))
        {
            Some("query")
        } else if !self.routes.is_empty()
            && !facts.route.is_ok_and(|route| self.routes.iter().any(|name| name == route.name))
        {
            Some("route")
        } else {
            None
        }
    }

    /// Whether it has an `asn` or a `country`.
    pub fn reads_geo(&self) -> bool {
        !self.asns.is_empty() || !self.countries.is_empty()
    }

    fn covers(&self, method: &str) -> bool {
        let is = |name: &str| method.eq_ignore_ascii_case(name);
        self.methods.iter().any(|listed| is(listed.as_str()) || (listed == Method::GET && is("HEAD")))
    }
}

impl fmt::Display for Matcher {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fn any_of(lead: &str, items: &[impl ToString]) -> Option<String> {
            let items: Vec<_> = items.iter().map(ToString::to_string).collect();
            (!items.is_empty()).then(|| format!("{lead}{}", items.join(" or ")))
        }
        // Header and query patterns can be secrets, so only their names are said.
        let mut words = Vec::from_iter(any_of("", &self.methods));
        words.push("requests".into());
        words.extend(any_of("to ", &self.paths));
        words.extend(any_of("on ", &self.hosts));
        words.extend(self.addresses.as_ref().map(|_| "from the listed addresses".into()));
        words.extend(any_of("from ", &self.asns));
        words.extend(any_of("from ", &self.countries));
        words.extend(self.headers.iter().map(|(name, _)| format!("with a matching {name} header")));
        words.extend(self.queries.iter().map(|(name, _)| format!("with a matching {name} parameter")));
        words.extend(any_of("for the route ", &self.routes));
        f.write_str(&words.join(" "))
    }
}

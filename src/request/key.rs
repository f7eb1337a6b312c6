//! What a rule counts by, and how that is read from a request.

use std::{borrow::Cow, fmt, str::FromStr};

use http::{HeaderName, header};
use percent_encoding::percent_decode;
use smallvec::{SmallVec, smallvec};

use super::{
    Asn, Client, Facts, Identity, Key, Needs, PassId,
    identity::Piece,
    input::{self, MAX_VALUES, TooManyValues, Values},
    network,
};

/// The IPv6 prefix that goes with an `ip/N` key: what one site is usually given.
const SITE_PREFIX: u8 = 48;

/// The most keys that one request has under one rule. Each part's readings multiply them.
const MAX_IDENTITIES: usize = 16;

/// The kinds of [`KeyPart`] as they are written, for help and error messages.
pub const KEY_KINDS: &str =
    "ip, ip/24, asn, country, header:NAME, cookie:NAME, query:NAME, bearer, host, path or global";

/// One thing that a key is made of. Only `request` and `config` know the kinds: all other modules
/// ask a [`KeySpec`] what they need to know.
#[derive(Clone, Debug, PartialEq)]
pub enum KeyPart {
    Ip,
    /// An IPv4 network of this prefix length.
    Network(u8),
    Asn,
    Country,
    Header(HeaderName),
    Cookie(String),
    Query(String),
    Bearer,
    Host,
    Path,
    Global,
}

/// What a key is read from, beyond the client's address and the path.
#[derive(Clone, Debug, PartialEq)]
pub enum Input {
    Header(HeaderName),
    /// A query parameter.
    Parameter(String),
}

impl KeyPart {
    /// Whether the client supplies it, so that it can be missing or invented, and is a secret.
    pub fn is_value(&self) -> bool {
        matches!(self, Self::Header(_) | Self::Cookie(_) | Self::Query(_) | Self::Bearer)
    }

    pub fn is_address(&self) -> bool {
        matches!(self, Self::Ip | Self::Network(_))
    }

    /// Whether a database gives it, so that it can be missing.
    pub fn is_geo(&self) -> bool {
        matches!(self, Self::Asn | Self::Country)
    }

    fn input(&self) -> Option<Input> {
        match self {
            Self::Header(name) => Some(Input::Header(name.clone())),
            Self::Cookie(_) => Some(Input::Header(header::COOKIE)),
            Self::Bearer => Some(Input::Header(header::AUTHORIZATION)),
            Self::Host => Some(Input::Header(header::HOST)),
            Self::Query(name) => Some(Input::Parameter(name.clone())),
            Self::Ip | Self::Network(_) | Self::Asn | Self::Country | Self::Path | Self::Global => None,
        }
    }

    fn of_client(&self, client: Client) -> Piece<'static> {
        Piece::Address(match *self {
            Self::Network(prefix) => network(client.counted_address(), prefix, SITE_PREFIX),
            _ => client.network,
        })
    }

    /// The piece of a part that is not a value. `None` if no database knows the address.
    fn piece<'a>(&self, facts: &'a Facts<'_>) -> Result<Option<Piece<'a>>, KeyError> {
        let client = || facts.client.ok_or(KeyError::NoAddress);
        let text = match self {
            Self::Host => Some(Cow::Borrowed(&*facts.host)),
            Self::Path => Some(facts.path.normal().into()),
            Self::Global => Some("global".into()),
            Self::Asn => client().map(|_| facts.geo.asn)?.map(|asn| asn.to_string().into()),
            Self::Country => client().map(|_| facts.geo.country)?.map(|country| country.to_string().into()),
            _ => return Ok(Some(self.of_client(client()?))),
        };
        Ok(text.map(Piece::Public))
    }

    /// The readings of a part that is a value. There are none if it is missing.
    fn values<'a>(&self, facts: &'a Facts<'_>) -> Result<Values<'a>, KeyError> {
        let lines = |name| facts.headers.get_all(name).into_iter().map(|line| line.as_bytes().trim_ascii().into());
        match self {
            Self::Header(name) => self.one_value(lines(name)),
            Self::Bearer => self.one_value(lines(&header::AUTHORIZATION)),
            Self::Query(name) => self.one_value(input::plain_values(facts.query(name)).map(|value| match value {
                Cow::Borrowed(text) => text.as_bytes().into(),
                Cow::Owned(text) => text.into_bytes().into(),
            })),
            Self::Cookie(name) => input::cookie(facts.headers, name).map_err(|_| KeyError::TooMany(self.clone())),
            _ => Ok(Values::default()),
        }
    }

    /// The readings of a value that may be sent several times, but not differently.
    fn one_value<'a>(&self, sent: impl Iterator<Item = Cow<'a, [u8]>>) -> Result<Values<'a>, KeyError> {
        let mut first: Option<Values<'a>> = None;
        for value in sent {
            let values = self.readings_of(value).map_err(|_| KeyError::TooMany(self.clone()))?;
            match &first {
                Some(first) if *first != values => return Err(KeyError::Conflict(self.clone())),
                Some(_) => {}
                None => first = Some(values),
            }
        }
        Ok(first.unwrap_or_default())
    }

    fn readings_of<'a>(&self, value: Cow<'a, [u8]>) -> Result<Values<'a>, TooManyValues> {
        match (self, value) {
            (Self::Bearer, Cow::Borrowed(line)) => input::bearer(line),
            (Self::Header(name), Cow::Borrowed(line)) if name == header::AUTHORIZATION => input::authorization(line),
            (_, value) => input::token(value),
        }
    }

    /// The pieces that an operator could mean by `text`, if it is not an address.
    fn pieces_meant_by<'a>(&self, text: &'a str) -> Vec<Piece<'a>> {
        let typed = text.as_bytes();
        let values = match self {
            Self::Ip | Self::Network(_) => return Vec::new(),
            Self::Host | Self::Path | Self::Global => return vec![Piece::Public(text.to_lowercase().into())],
            Self::Asn => {
                return text.parse().map(|asn: Asn| Piece::Public(asn.to_string().into())).into_iter().collect();
            }
            Self::Country => return vec![Piece::Public(text.to_uppercase().into())],
            Self::Header(_) => self.readings_of(typed.into()),
            Self::Bearer => match input::bearer(typed) {
                Ok(values) if values.0.is_empty() => input::token(typed.into()),
                with_scheme => with_scheme,
            },
            Self::Query(_) => input::token(percent_decode(typed).into()),
            Self::Cookie(_) => input::cookie_value(typed),
        };
        values.unwrap_or_default().0.into_iter().map(Piece::Secret).collect()
    }
}

impl FromStr for KeyPart {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once([':', '/']).map_or((text, ""), |(kind, name)| (kind, name.trim()));
        let part = match (kind.trim().to_ascii_lowercase().as_str(), name) {
            ("ip", "") => Some(Self::Ip),
            ("ip", prefix) => prefix.parse().ok().filter(|prefix| (1..=32).contains(prefix)).map(Self::Network),
            ("asn", "") => Some(Self::Asn),
            ("country", "") => Some(Self::Country),
            ("bearer", "") => Some(Self::Bearer),
            ("host", "") => Some(Self::Host),
            ("path", "") => Some(Self::Path),
            ("global", "") => Some(Self::Global),
            (_, name) if name.is_empty() || name.contains([',', '+', ' ']) => None,
            ("header", name) => name.parse().ok().map(Self::Header),
            ("cookie", name) => Some(Self::Cookie(name.into())),
            ("query", name) => Some(Self::Query(name.into())),
            _ => None,
        };
        part.ok_or_else(|| format!("`{}` is not a key: write {KEY_KINDS}, and several as a list", text.escape_debug()))
    }
}

impl fmt::Display for KeyPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Ip => f.write_str("ip"),
            Self::Network(prefix) => write!(f, "ip/{prefix}"),
            Self::Header(name) => write!(f, "header:{name}"),
            Self::Cookie(name) => write!(f, "cookie:{name}"),
            Self::Query(name) => write!(f, "query:{name}"),
            Self::Asn => f.write_str("asn"),
            Self::Country => f.write_str("country"),
            Self::Bearer => f.write_str("bearer"),
            Self::Host => f.write_str("host"),
            Self::Path => f.write_str("path"),
            Self::Global => f.write_str("global"),
        }
    }
}

/// Why a request has no key.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum KeyError {
    #[error("{0} is missing")]
    Missing(KeyPart),
    #[error("{0} is sent twice, with different values")]
    Conflict(KeyPart),
    #[error("{0} has more than {MAX_VALUES} values")]
    TooMany(KeyPart),
    #[error("the client's address is not known")]
    NoAddress,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum OnMissingKey {
    /// The client's address stands in for the missing part.
    Ip,
    Skip,
    Refuse,
}

/// The parts of a rule's key. There is at least one.
#[derive(Clone, Debug, PartialEq)]
pub struct KeySpec(pub Vec<KeyPart>);

impl KeySpec {
    /// The keys of `facts`: one, unless a value has several readings. Each is to be charged.
    pub fn identify<'a>(
        &self,
        facts: &'a Facts<'_>,
        on_missing: OnMissingKey,
    ) -> Result<SmallVec<[Identity<'a>; 1]>, KeyError> {
        let mut identities: SmallVec<[Identity<'a>; 1]> = smallvec![Identity::default()];
        for part in &self.0 {
            if !part.is_value()
                && let Some(piece) = part.piece(facts)?
            {
                append(&mut identities, piece);
                continue;
            }
            let mut values = part.values(facts)?.0;
            if identities.len() * values.len() > MAX_IDENTITIES {
                return Err(KeyError::TooMany(part.clone()));
            }
            if values.len() > 1 {
                for earlier in std::mem::take(&mut identities) {
                    identities.extend(values.iter().map(|value| earlier.with(Piece::Secret(value.clone()))));
                }
            } else if let Some(value) = values.pop() {
                append(&mut identities, Piece::Secret(value));
            } else if on_missing == OnMissingKey::Ip && (part.is_geo() || !facts.is_preflight()) {
                append(&mut identities, KeyPart::Ip.of_client(facts.client.ok_or(KeyError::NoAddress)?));
            } else {
                return Err(KeyError::Missing(part.clone()));
            }
        }
        Ok(identities)
    }

    /// The one key that stands for a request where it can have only one. Its address does if nothing else can.
    pub fn one_key(&self, facts: &Facts<'_>, client: Client) -> Key {
        match self.identify(facts, OnMissingKey::Ip).as_deref() {
            Ok([identity]) => identity.key(),
            _ => Identity::of_client(client).key(),
        }
    }

    /// Whether a pass takes the key's place under a rule with `challenge`. If not, the address is added to the key.
    pub fn is_replaced_by_pass(&self) -> bool {
        self.0.iter().all(|part| part.is_address() || part.is_geo() || *part == KeyPart::Global)
    }

    /// The key of a client with a pass, which would have `identity` without one.
    pub fn key_with_pass(&self, identity: &Identity<'_>, pass: PassId, client: Client) -> Key {
        if self.is_replaced_by_pass() { pass.into() } else { identity.with(KeyPart::Ip.of_client(client)).key() }
    }

    /// The position of the part whose value tiers list: the first that the client supplies.
    pub fn tier_part(&self) -> Option<usize> {
        self.0.iter().position(KeyPart::is_value)
    }

    /// The keys that an operator could mean by `text`: an address, a value or a fingerprint.
    pub fn candidates(&self, text: &str, client: Option<Client>) -> Vec<Key> {
        let mut pieces = Vec::new();
        if let [part] = &self.0[..] {
            pieces.extend(client.filter(|_| part.is_address() || part.is_value()).map(|client| part.of_client(client)));
            pieces.extend(part.pieces_meant_by(text));
        }
        pieces.into_iter().map(|piece| Identity([piece].into()).key()).chain(text.parse()).collect()
    }

    /// Whether different clients have different keys.
    pub fn tells_clients_apart(&self) -> bool {
        self.0.iter().any(|part| part.is_address() || part.is_value())
    }

    /// Whether all requests have the same key.
    pub fn is_global(&self) -> bool {
        self.0 == [KeyPart::Global]
    }

    pub fn needs(&self) -> Needs {
        Needs {
            path: self.0.contains(&KeyPart::Path),
            host: self.0.contains(&KeyPart::Host),
            geo: self.0.iter().any(KeyPart::is_geo),
        }
    }

    /// The headers and query parameters that the key is read from.
    pub fn inputs(&self) -> impl Iterator<Item = Input> {
        self.0.iter().filter_map(KeyPart::input)
    }

    /// The parts as one word. Stored state is found by it, so its spelling must never change.
    pub fn id(&self) -> String {
        self.joined(",")
    }

    fn joined(&self, separator: &str) -> String {
        self.0.iter().map(KeyPart::to_string).collect::<Vec<_>>().join(separator)
    }
}

fn append<'a>(identities: &mut [Identity<'a>], piece: Piece<'a>) {
    if let [others @ .., last] = identities {
        for other in others {
            other.0.push(piece.clone());
        }
        last.0.push(piece);
    }
}

impl fmt::Display for KeySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.joined(" and "))
    }
}

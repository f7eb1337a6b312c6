//! What a request is counted under, and its fingerprint.

use std::{borrow::Cow, cell::Cell, fmt, hash::BuildHasher, net::IpAddr, str::FromStr};

use foldhash::fast::FixedState;
use http::{HeaderName, header};
use ipnet::IpNet;
use percent_encoding::percent_decode;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::{Client, Facts, Needs, format_network, network, printable, same_parameter};

/// The IPv6 prefix that goes with an `ip/N` key: what one site is usually given.
const SITE_PREFIX: u8 = 48;

/// How many addresses' fingerprints a thread remembers. A page's requests come together, and most meet
/// several rules by address.
const RECENT_ADDRESSES: usize = 256;

/// The kinds of [`KeyPart`] as they are written, for help and error messages.
pub const KEY_KINDS: &str = "ip, ip/24, header:NAME, cookie:NAME, query:NAME, bearer, host, path or global";

/// A key's fingerprint: the first 64 bits of a SHA-256, the same on every node and in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(pub u64);

impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:016x}", self.0)
    }
}

impl FromStr for Key {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        u64::from_str_radix(text, 16).ok().filter(|_| text.len() == 16).map(Self).ok_or(())
    }
}

/// The SHA-256 of a value, as `sha256sum` gives it.
pub fn digest(value: &[u8]) -> [u8; 32] {
    Sha256::digest(value).into()
}

/// One thing that a key is made of. Only `request` and `config` know the kinds: all other modules
/// ask a [`KeySpec`] what they need to know.
#[derive(Clone, Debug, PartialEq)]
pub enum KeyPart {
    Ip,
    /// An IPv4 network of this prefix length.
    Network(u8),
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

    fn input(&self) -> Option<Input> {
        match self {
            Self::Header(name) => Some(Input::Header(name.clone())),
            Self::Cookie(_) => Some(Input::Header(header::COOKIE)),
            Self::Bearer => Some(Input::Header(header::AUTHORIZATION)),
            Self::Host => Some(Input::Header(header::HOST)),
            Self::Query(name) => Some(Input::Parameter(name.clone())),
            Self::Ip | Self::Network(_) | Self::Path | Self::Global => None,
        }
    }

    fn of_client(&self, client: Client) -> Piece<'static> {
        Piece::Address(match *self {
            Self::Network(prefix) => network(client.address, prefix, SITE_PREFIX),
            _ => client.network,
        })
    }

    fn read<'a>(&self, facts: &'a Facts<'_>) -> Result<Piece<'a>, KeyError> {
        let lines = |name| facts.headers.get_all(name).into_iter().map(|line| line.as_bytes().trim_ascii());
        let value = match self {
            Self::Ip | Self::Network(_) => {
                return facts.client.map(|client| self.of_client(client)).ok_or(KeyError::NoAddress);
            }
            Self::Host => return Ok(Piece::Public(Cow::Borrowed(&facts.host))),
            Self::Path => return Ok(Piece::Public(facts.path.normal().into())),
            Self::Global => return Ok(Piece::Public("global".into())),
            Self::Header(name) if name == header::AUTHORIZATION => single(lines(name).map(credentials)),
            Self::Header(name) => single(lines(name).map(Cow::from)),
            Self::Bearer => single(lines(&header::AUTHORIZATION).map(|line| bearer(line).unwrap_or_default().into())),
            Self::Query(name) => single(facts.query(name).map(|value| value.into_owned().into_bytes().into())),
            Self::Cookie(name) => {
                let pairs = lines(&header::COOKIE).flat_map(|line| line.split(|&byte| byte == b';'));
                single(pairs.filter_map(|pair| cookie(pair, name)))
            }
        };
        match value {
            Ok(Some(value)) => Ok(Piece::Secret(value)),
            Ok(None) => Err(KeyError::Missing(self.clone())),
            Err(Differing) => Err(KeyError::Conflict(self.clone())),
        }
    }
}

struct Differing;

/// The one value that all of `values` have, unless it is empty.
fn single<'a>(mut values: impl Iterator<Item = Cow<'a, [u8]>>) -> Result<Option<Cow<'a, [u8]>>, Differing> {
    let Some(first) = values.next() else { return Ok(None) };
    if values.all(|other| other == first) { Ok(Some(first).filter(|value| !value.is_empty())) } else { Err(Differing) }
}

fn scheme_and_token(line: &[u8]) -> Option<(&[u8], &[u8])> {
    let (scheme, token) = line.split_at(line.iter().position(u8::is_ascii_whitespace)?);
    Some((scheme, token.trim_ascii()))
}

fn bearer(line: &[u8]) -> Option<&[u8]> {
    scheme_and_token(line).filter(|(scheme, _)| scheme.eq_ignore_ascii_case(b"bearer")).map(|(_, token)| token)
}

/// An `Authorization` value in its usual spelling: `Bearer k` for `bEARER   k`.
fn credentials(line: &[u8]) -> Cow<'_, [u8]> {
    let Some((scheme, token)) = scheme_and_token(line) else { return line.into() };
    let mut usual = [&scheme.to_ascii_lowercase(), &b" "[..], token].concat();
    usual[0].make_ascii_uppercase();
    usual.into()
}

/// The value of `pair` if it has this name, as apps read it: unquoted and percent-decoded.
fn cookie<'a>(pair: &'a [u8], name: &str) -> Option<Cow<'a, [u8]>> {
    let (found, value) = pair.split_at(pair.iter().position(|&byte| byte == b'=')?);
    let value = value[1..].trim_ascii();
    let value = value.strip_prefix(b"\"").and_then(|rest| rest.strip_suffix(b"\"")).unwrap_or(value);
    same_parameter(str::from_utf8(found).ok()?.trim(), name).then(|| percent_decode(value).into())
}

impl FromStr for KeyPart {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (kind, name) = text.split_once([':', '/']).map_or((text, ""), |(kind, name)| (kind, name.trim()));
        let part = match (kind.trim().to_ascii_lowercase().as_str(), name) {
            ("ip", "") => Some(Self::Ip),
            ("ip", prefix) => prefix.parse().ok().filter(|prefix| (1..=32).contains(prefix)).map(Self::Network),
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
    /// The key of `facts`.
    pub fn identify<'a>(&self, facts: &'a Facts<'_>, on_missing: OnMissingKey) -> Result<Identity<'a>, KeyError> {
        let mut pieces = SmallVec::new();
        for part in &self.0 {
            pieces.push(match part.read(facts) {
                Err(KeyError::Missing(_)) if on_missing == OnMissingKey::Ip && !facts.is_preflight() => {
                    KeyPart::Ip.read(facts)?
                }
                // Browsers do send one name twice, for two paths or domains, so that is not turned away.
                // It is not known which of them the app takes, so neither counts.
                Err(KeyError::Conflict(KeyPart::Cookie(_))) if on_missing != OnMissingKey::Refuse => {
                    KeyPart::Ip.read(facts)?
                }
                other => other?,
            });
        }
        Ok(Identity(pieces))
    }

    /// The keys that an operator could mean by `text`: an address, a value or a fingerprint.
    pub fn candidates(&self, text: &str, client: Option<Client>) -> Vec<Key> {
        let mut pieces = Vec::new();
        if let [part] = &self.0[..] {
            pieces.extend(client.filter(|_| part.is_address() || part.is_value()).map(|client| part.of_client(client)));
            pieces.extend(match part {
                KeyPart::Ip | KeyPart::Network(_) => None,
                KeyPart::Host | KeyPart::Path | KeyPart::Global => Some(Piece::Public(text.to_lowercase().into())),
                KeyPart::Header(name) if name == header::AUTHORIZATION => {
                    Some(Piece::Secret(credentials(text.trim().as_bytes())))
                }
                KeyPart::Bearer => Some(Piece::Secret(bearer(text.as_bytes()).unwrap_or(text.as_bytes()).into())),
                KeyPart::Cookie(_) | KeyPart::Query(_) => Some(Piece::Secret(percent_decode(text.as_bytes()).into())),
                KeyPart::Header(_) => Some(Piece::Secret(text.as_bytes().into())),
            });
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
        Needs { path: self.0.contains(&KeyPart::Path), host: self.0.contains(&KeyPart::Host) }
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

impl fmt::Display for KeySpec {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.joined(" and "))
    }
}

enum Piece<'a> {
    Address(IpNet),
    Public(Cow<'a, str>),
    Secret(Cow<'a, [u8]>),
}

/// One request's key, before it is reduced to a fingerprint.
pub struct Identity<'a>(SmallVec<[Piece<'a>; 1]>);

impl Identity<'_> {
    /// The fingerprint.
    pub fn key(&self) -> Key {
        thread_local!(static RECENT: [Cell<Option<(IpAddr, Key)>>; RECENT_ADDRESSES] = const {
            [const { Cell::new(None) }; RECENT_ADDRESSES]
        });
        let [Piece::Address(network)] = self.0[..] else { return self.hash() };
        let address = network.addr();
        RECENT.with(|recent| {
            let slot = &recent[FixedState::default().hash_one(address) as usize % RECENT_ADDRESSES];
            let key = match slot.get() {
                Some((known, key)) if known == address => key,
                _ => self.hash(),
            };
            slot.set(Some((address, key)));
            key
        })
    }

    /// Stored state is found by this, so its encoding must never change.
    fn hash(&self) -> Key {
        let mut hasher = Sha256::new();
        let mut add = |kind: u8, bytes: &[u8]| {
            hasher.update([kind]);
            hasher.update((bytes.len() as u32).to_be_bytes());
            hasher.update(bytes);
        };
        for piece in &self.0 {
            match piece {
                Piece::Address(network) => match network.addr() {
                    IpAddr::V4(v4) => add(b'a', &v4.octets()),
                    IpAddr::V6(v6) => add(b'a', &v6.octets()),
                },
                Piece::Public(text) => add(b'p', text.as_bytes()),
                Piece::Secret(value) => add(b's', value),
            }
        }
        let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = hasher.finalize().into();
        Key(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }

    /// The values that the client supplied.
    pub fn secrets(&self) -> impl Iterator<Item = &[u8]> {
        self.0.iter().filter_map(|piece| if let Piece::Secret(value) = piece { Some(&**value) } else { None })
    }

    /// What operators see, and can give back to `inspect`. It holds no secret.
    pub fn label(&self) -> String {
        match &self.0[..] {
            [Piece::Address(network)] => format_network(*network),
            [Piece::Public(text)] if !text.is_empty() && printable(text.as_bytes()) == *text => text.to_string(),
            _ => self.key().to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_remembered_fingerprint_is_that_of_its_own_address() {
        for number in (0..4 * RECENT_ADDRESSES as u32).flat_map(|number| [number, number, number / 2]) {
            let identity = Identity([Piece::Address(IpAddr::from(number.to_be_bytes()).into())].into());
            assert_eq!(identity.key(), identity.hash());
        }
    }
}

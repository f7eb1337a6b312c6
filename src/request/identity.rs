//! One request's key, and its fingerprint.

use std::{borrow::Cow, cell::Cell, fmt, hash::BuildHasher, net::IpAddr, str::FromStr};

use foldhash::fast::FixedState;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};
use smallvec::SmallVec;

use super::{Client, format_network, input::Value, printable};

/// How many addresses' fingerprints a thread remembers. A page's requests come together, and most meet
/// several rules by address.
const RECENT_ADDRESSES: usize = 256;

/// A key's fingerprint: the first 64 bits of a SHA-256, the same on every node and in every run.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Key(pub u64);

impl Key {
    /// The fingerprint of a text that is no request's key, such as the name of an upstream.
    pub fn of_text(text: &str) -> Self {
        let [a, b, c, d, e, f, g, h, ..] = digest(text.as_bytes());
        Self(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }
}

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

/// Tells one pass from another. It is not enough to make the pass from.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct PassId(pub u64);

impl From<PassId> for Key {
    /// An id is part of a signature, and so is as evenly spread as a fingerprint already.
    fn from(pass: PassId) -> Self {
        Self(pass.0)
    }
}

/// The SHA-256 of a value, as `sha256sum` gives it.
pub fn digest(value: &[u8]) -> [u8; 32] {
    Sha256::digest(value).into()
}

/// What one part of a key is for one request.
#[derive(Clone)]
pub(super) enum Piece<'a> {
    Address(IpNet),
    Public(Cow<'a, str>),
    Secret(Value<'a>),
}

/// One request's key, before it is reduced to a fingerprint.
#[derive(Clone, Default)]
pub struct Identity<'a>(pub(super) SmallVec<[Piece<'a>; 1]>);

impl<'a> Identity<'a> {
    /// The client's under the key `ip`.
    pub fn of_client(client: Client) -> Self {
        Self([Piece::Address(client.network)].into())
    }

    /// A copy with one more piece.
    pub(super) fn with(&self, piece: Piece<'a>) -> Self {
        Self(self.0.iter().cloned().chain([piece]).collect())
    }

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
                Piece::Secret(value) => add(b's', &value.bytes),
            }
        }
        let [a, b, c, d, e, f, g, h, ..]: [u8; 32] = hasher.finalize().into();
        Key(u64::from_be_bytes([a, b, c, d, e, f, g, h]))
    }

    /// The spellings by which a tier may list the value of the part at `index`.
    pub fn spellings(&self, index: usize) -> impl Iterator<Item = &[u8]> {
        let value = if let Some(Piece::Secret(value)) = self.0.get(index) { Some(value) } else { None };
        value.into_iter().flat_map(|value| [&*value.bytes].into_iter().chain(value.listed_as.as_deref()))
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

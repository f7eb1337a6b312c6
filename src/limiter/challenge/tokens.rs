//! The two signed texts: a form's token, and a pass.
//!
//! Each is its fields and their signature, in Base64. The signed text starts with a word of its own, so
//! that one can never be taken for the other.

use std::net::IpAddr;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use http::{HeaderMap, header};
use ipnet::IpNet;

use super::target::Target;
use crate::{
    algorithm::{SECOND, Span, Timestamp},
    request::PassId,
    store::{Signature, SigningKey},
};

/// A form is good from this long after it was made, so that a client must stay for its answer.
const FORM_DELAY: Span = SECOND;

/// And until this long after.
pub const FORM_LIFE: Span = Span::from_secs(10 * 60);

const COOKIE_LEAD: &str = "penstock_pass=";

/// A browser may have an old cookie beside the new one. More would only cost signature checks.
const MAX_COOKIES: usize = 2;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Pass {
    pub id: PassId,
    /// When its form was made. So all of it follows from the form, which always gives the same pass.
    made_at: Timestamp,
}

/// A token that ties a form to an address, a target and a time.
pub fn form_token(network: IpNet, target: &Target<'_>, time: Timestamp, key: &SigningKey) -> String {
    let made_at = time.as_micros().to_be_bytes();
    let signature = key.sign(&[b"form", &octets(network), &made_at, target.as_str().as_bytes()]);
    BASE64_URL_SAFE_NO_PAD.encode([&made_at[..], &signature].concat())
}

/// The values of a request's pass cookies. Only Penstock reads them, so they have one spelling.
pub fn pass_cookies(headers: &HeaderMap) -> impl Iterator<Item = &[u8]> {
    let cookies =
        headers.get_all(header::COOKIE).into_iter().flat_map(|line| line.as_bytes().split(|&byte| byte == b';'));
    cookies.filter_map(|cookie| cookie.trim_ascii().strip_prefix(COOKIE_LEAD.as_bytes())).take(MAX_COOKIES)
}

impl Pass {
    /// The pass that a form stands for, if it was made for this address and target.
    pub fn from_form(token: &str, network: IpNet, target: &Target<'_>, key: &SigningKey) -> Option<Self> {
        let (made_at, signature) = decode::<8>(token.as_bytes())?;
        if !key.verifies(&[b"form", &octets(network), &made_at, target.as_str().as_bytes()], &signature) {
            return None;
        }
        let id = PassId(u64::from_be_bytes(*signature.first_chunk()?));
        Some(Self { id, made_at: Timestamp::from_micros(u64::from_be_bytes(made_at)) })
    }

    /// Whether its form is neither early nor late.
    pub fn can_be_given_at(self, time: Timestamp) -> bool {
        (FORM_DELAY..=FORM_LIFE).contains(&(time - self.made_at))
    }

    pub fn from_cookie(value: &[u8], key: &SigningKey) -> Option<Self> {
        let (fields, signature) = decode::<16>(value)?;
        let id = PassId(u64::from_be_bytes(*fields.first_chunk()?));
        let made_at = Timestamp::from_micros(u64::from_be_bytes(*fields.last_chunk()?));
        key.verifies(&[b"pass", &fields], &signature).then_some(Self { id, made_at })
    }

    /// The cookie's name and value.
    pub fn to_cookie(self, key: &SigningKey) -> String {
        let fields = [self.id.0.to_be_bytes(), self.made_at.as_micros().to_be_bytes()].concat();
        let signature = key.sign(&[b"pass", &fields]);
        let mut cookie = String::from(COOKIE_LEAD);
        BASE64_URL_SAFE_NO_PAD.encode_string([&fields[..], &signature].concat(), &mut cookie);
        cookie
    }

    /// How much longer it is good. `None` if it has expired, or is from the future.
    pub fn remaining(self, lasts: Span, time: Timestamp) -> Option<Span> {
        if time < self.made_at { None } else { (self.made_at + lasts).remaining(time) }
    }
}

/// `N` bytes of fields, and a signature.
fn decode<const N: usize>(text: &[u8]) -> Option<([u8; N], Signature)> {
    const LONGEST: usize = 48;
    let mut bytes = [0; LONGEST];
    let length = BASE64_URL_SAFE_NO_PAD.decode_slice(text, &mut bytes).ok()?;
    let (fields, signature) = bytes[..length].split_first_chunk()?;
    Some((*fields, signature.try_into().ok()?))
}

fn octets(network: IpNet) -> [u8; 16] {
    match network.addr() {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::algorithm::{DAY, MICROSECOND};

    const MADE: Timestamp = Timestamp::after_epoch(Span::from_days(20_000));

    fn network(last: u8) -> IpNet {
        IpAddr::from([192, 0, 2, last]).into()
    }

    /// Each text that differs from `text` in one character, or in its length.
    fn forgeries(text: &str) -> Vec<String> {
        let mut all = vec![String::new(), text[1..].into(), format!("{text}A"), format!("{text}="), text.repeat(500)];
        for at in 0..text.len() {
            all.extend(('A'..='z').map(|other| format!("{}{other}{}", &text[..at], &text[at + 1..])));
        }
        all.retain(|other| other != text);
        all
    }

    #[test]
    fn a_form_is_good_from_its_address_for_its_target_from_one_second_to_ten_minutes() {
        let key = SigningKey::new(b"key");
        let target = Target::new("/page");
        let token = form_token(network(1), &target, MADE, &key);
        let pass = Pass::from_form(&token, network(1), &target, &key).unwrap();
        let ages = [Span::ZERO, SECOND - MICROSECOND, SECOND, FORM_LIFE, FORM_LIFE + MICROSECOND];
        assert_eq!(ages.map(|age| pass.can_be_given_at(MADE + age)), [false, false, true, true, false]);

        assert_eq!(Pass::from_form(&token, network(2), &target, &key), None);
        assert_eq!(Pass::from_form(&token, network(1), &Target::new("/other"), &key), None);
        assert_eq!(Pass::from_form(&token, network(1), &target, &SigningKey::new(b"other")), None);
        for forged in forgeries(&token) {
            assert_eq!(Pass::from_form(&forged, network(1), &target, &key), None, "{forged}");
        }
    }

    #[test]
    fn a_pass_has_one_spelling_and_lasts_its_time() {
        let key = SigningKey::new(b"key");
        let pass = Pass { id: PassId(7), made_at: MADE };
        let cookie = pass.to_cookie(&key);
        let value = cookie.strip_prefix(COOKIE_LEAD).unwrap();
        assert_eq!(Pass::from_cookie(value.as_bytes(), &key), Some(pass));
        assert_eq!(Pass::from_cookie(value.as_bytes(), &SigningKey::new(b"other")), None);
        for forged in forgeries(value) {
            assert_eq!(Pass::from_cookie(forged.as_bytes(), &key), None, "{forged}");
        }
        let remaining = [MADE - SECOND, MADE + SECOND, MADE + DAY].map(|time| pass.remaining(DAY, time));
        assert_eq!(remaining, [None, Some(DAY - SECOND), None]);
    }
}

//! The secret that forms and passes are signed with.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use arc_swap::{ArcSwapOption, Guard};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

/// The first half of an HMAC-SHA-256.
pub type Signature = [u8; 16];

pub struct SigningKey {
    pub(super) bytes: Vec<u8>,
    /// It has taken in the key, which is half the work of a short signature.
    keyed: Hmac<Sha256>,
}

/// The key that a store has made or loaded. There is none until one is wanted.
#[derive(Default)]
pub(super) struct Secret {
    key: ArcSwapOption<SigningKey>,
    /// It was made here, and the state file does not have it yet.
    is_new: AtomicBool,
}

impl SigningKey {
    pub fn new(bytes: &[u8]) -> Self {
        Self { bytes: bytes.into(), keyed: Hmac::new_from_slice(bytes).expect("HMAC takes a key of any length") }
    }

    /// Signs the parts as one text. All but the last must have fixed lengths.
    pub fn sign(&self, parts: &[&[u8]]) -> Signature {
        let mac = self.mac_of(parts).finalize().into_bytes();
        std::array::from_fn(|index| mac[index])
    }

    /// It compares in constant time.
    pub fn verifies(&self, parts: &[&[u8]], signature: &Signature) -> bool {
        self.mac_of(parts).verify_truncated_left(signature).is_ok()
    }

    fn mac_of(&self, parts: &[&[u8]]) -> Hmac<Sha256> {
        let mut mac = self.keyed.clone();
        for part in parts {
            mac.update(part);
        }
        mac
    }
}

impl Secret {
    pub fn key(&self) -> Guard<Option<Arc<SigningKey>>> {
        self.key.load()
    }

    /// Makes a key if there is none. True if it did.
    pub fn make(&self) -> bool {
        if self.key().is_some() {
            return false;
        }
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).expect("the system has random numbers");
        self.key.store(Some(SigningKey::new(&bytes).into()));
        self.is_new.store(true, Relaxed);
        true
    }

    /// Takes the key that the state file or Redis has.
    pub fn restore(&self, bytes: &[u8]) {
        self.key.store(Some(SigningKey::new(bytes).into()));
        self.is_new.store(false, Relaxed);
    }

    /// The key, once, if it is yet to be saved.
    pub fn take_change(&self) -> Option<Arc<SigningKey>> {
        if self.is_new.swap(false, Relaxed) { self.key.load_full() } else { None }
    }
}

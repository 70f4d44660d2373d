//! The `chap-sha1` login: a client proves that it knows a password without sending it.

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;
use sha1::{Digest, Sha1};
use subtle::ConstantTimeEq;

use super::Salt;

pub const METHOD: &str = "chap-sha1";

const DIGEST_LEN: usize = 20;
type Sha1Digest = [u8; DIGEST_LEN];

fn sha1(bytes: &[u8]) -> Sha1Digest {
    Sha1::digest(bytes).into()
}

/// What `_user` stores for a password. It has no `Debug`, so that it reaches no log.
#[derive(Clone)]
pub struct PasswordHash(Sha1Digest);

impl PasswordHash {
    pub fn of(password: &str) -> Self {
        Self(sha1(&sha1(password.as_bytes())))
    }

    pub fn from_base64(text: &[u8]) -> Option<Self> {
        BASE64.decode(text).ok()?.try_into().ok().map(Self)
    }

    pub fn to_base64(&self) -> String {
        BASE64.encode(self.0)
    }

    pub fn accepts(&self, salt: &Salt, scramble: &[u8]) -> bool {
        scramble
            .try_into()
            .is_ok_and(|scramble| sha1(&self.mask(salt, scramble)).ct_eq(&self.0).into())
    }

    /// Its own inverse.
    fn mask(&self, salt: &Salt, digest: Sha1Digest) -> Sha1Digest {
        let mask = sha1(&[&salt.0[..DIGEST_LEN], &self.0].concat());
        std::array::from_fn(|at| digest[at] ^ mask[at])
    }
}

/// A client's answer to `salt`.
pub fn scramble(password: &str, salt: &Salt) -> Sha1Digest {
    PasswordHash::of(password).mask(salt, sha1(password.as_bytes()))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_empty_password_hashes_as_in_tarantool() {
        assert_eq!(PasswordHash::of("").to_base64(), "vhvewKp0tNyweZQ+cFKAlsyphfg=");
    }

    #[test]
    fn a_scramble_fits_one_password_and_one_salt() {
        let (hash, salt) = (PasswordHash::of("secret"), Salt([1; 32]));
        assert!(hash.accepts(&salt, &scramble("secret", &salt)));
        assert!(!hash.accepts(&salt, &scramble("Secret", &salt)));
        assert!(!hash.accepts(&Salt([2; 32]), &scramble("secret", &salt)));
        assert!(!hash.accepts(&salt, &[]));
    }
}

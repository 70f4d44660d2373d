//! The 128 bytes with which a server opens every connection.

use std::fmt;

use base64::Engine;
use base64::engine::general_purpose::STANDARD as BASE64;

use super::{Code, InstanceUuid, Result};

/// A Tarantool release, packed as on the wire.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub(super) u32);

impl Version {
    /// It takes RAFT messages and the state of the synchronous queue.
    pub fn has_elections(self) -> bool {
        self >= Self::new(2, 10, 0)
    }

    /// The release whose behaviour lycosa follows. Clients and peers pick features by it.
    pub const OURS: Self = Self::new(3, 3, 0);

    pub const fn new(major: u8, minor: u8, patch: u8) -> Self {
        Self(u32::from_be_bytes([0, major, minor, patch]))
    }

    pub fn parse(text: &str) -> Option<Self> {
        let mut parts = text.split(['.', '-']).map(|part| part.parse().ok());
        Some(Self::new(parts.next()??, parts.next()??, parts.next()??))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [_, major, minor, patch] = self.0.to_be_bytes();
        write!(f, "{major}.{minor}.{patch}")
    }
}

/// The random challenge of one connection.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Salt(pub [u8; 32]);

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Greeting {
    pub version: Version,
    pub instance: InstanceUuid,
    pub salt: Salt,
}

impl Greeting {
    pub const LEN: usize = 128;

    pub fn encode(&self) -> Vec<u8> {
        let title = format!("Tarantool {} (Binary) {}", self.version, self.instance);
        format!("{title:63}\n{:63}\n", BASE64.encode(self.salt.0)).into_bytes()
    }

    pub fn decode(bytes: &[u8; Self::LEN]) -> Result<Self> {
        let parse = || {
            let mut words = str::from_utf8(bytes).ok()?.split_ascii_whitespace();
            words.next().filter(|word| *word == "Tarantool")?;
            let version = Version::parse(words.next()?)?;
            words.next().filter(|word| *word == "(Binary)")?;
            let instance = words.next()?.parse().ok()?;
            let salt = Salt(BASE64.decode(words.next()?).ok()?.try_into().ok()?);
            Some(Self { version, instance, salt })
        };
        parse().ok_or_else(|| {
            Code::PROTOCOL
                .error("Invalid greeting: the address is not a lycosa or Tarantool binary port")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_greeting_is_two_lines_of_64_bytes() {
        let greeting = Greeting {
            version: Version::OURS,
            instance: InstanceUuid::random(),
            salt: Salt([7; 32]),
        };
        let bytes: [u8; Greeting::LEN] = greeting.encode().try_into().unwrap();
        assert!(bytes.starts_with(b"Tarantool 3.3.0 (Binary) "));
        assert_eq!([bytes[63], bytes[127]], [b'\n'; 2]);
        assert_eq!(Greeting::decode(&bytes), Ok(greeting));
        assert!(Greeting::decode(&[b'H'; Greeting::LEN]).is_err());
    }
}

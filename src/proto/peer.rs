//! How a member shows, on a connection that it has opened, that it is the node at the far end of one of the server's links.
//!
//! A node makes a random token for each run, and its ballot has the token's digest. So whoever follows it has
//! the digest from an address of its own choosing, and only that node can give the token.

use serde_bytes::ByteArray;
use sha1::{Digest, Sha1};

use super::msgpack::{self, Encode, Malformed, Reader};
use super::{InstanceUuid, Result, key};

/// Takes a [`PeerProof`], and gives whether the connection is now `admin`.
pub const AUTHENTICATE_PEER: &str = "box.authenticate_peer";

/// It has no `Debug`, so that it reaches no log.
#[derive(Clone, Copy)]
pub struct PeerToken([u8; 32]);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct TokenDigest([u8; 20]);

#[derive(Clone, Copy)]
pub struct PeerProof {
    pub instance: InstanceUuid,
    pub token: PeerToken,
    /// The node takes part in elections, so every leader is meant to follow it.
    pub has_elections: bool,
}

impl PeerToken {
    pub fn random() -> std::io::Result<Self> {
        let mut bytes = [0; 32];
        getrandom::fill(&mut bytes).map_err(std::io::Error::other)?;
        Ok(Self(bytes))
    }

    pub fn digest(&self) -> TokenDigest {
        TokenDigest(Sha1::digest(self.0).into())
    }
}

impl TokenDigest {
    pub(super) fn encode(&self, out: &mut Vec<u8>) {
        out.uint(key::TOKEN_DIGEST).bin(&self.0);
    }

    pub(super) fn decode(reader: &mut Reader) -> Result<Self, Malformed> {
        reader.blob()?.try_into().map(Self).map_err(|_| Malformed)
    }
}

impl PeerProof {
    pub fn arguments(&self) -> Vec<u8> {
        msgpack::serialize(&(self.instance, ByteArray::new(self.token.0), self.has_elections))
    }

    pub fn decode(arguments: &[u8]) -> Result<Self> {
        let (instance, token, has_elections): (_, ByteArray<32>, _) =
            msgpack::deserialize(arguments).map_err(|_| Malformed)?;
        Ok(Self { instance, token: PeerToken(token.into_array()), has_elections })
    }
}

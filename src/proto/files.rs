//! Fetching a node's snapshots and xlogs, for a backup.
//!
//! The request is a FETCH_SNAPSHOT with a key of lycosa's own. The answer is rows of that same kind, each with a piece
//! of a file, and then an OK. A server that does not know the key starts with the OK of an ordinary fetch.

use serde_bytes::Bytes;

use super::msgpack::{self, Encode, Malformed};
use super::{Header, InstanceUuid, Kind, Result, SyncId, Version, frame, key};

pub fn encode_request(instance: InstanceUuid, out: &mut Vec<u8>) {
    frame::put(out, &Header::of(Kind::FETCH_SNAPSHOT), |out| {
        out.map(3).uint(key::INSTANCE_UUID).str(instance.to_string());
        out.uint(key::SERVER_VERSION).uint(Version::OURS.0).uint(key::FILES).bool(true);
    });
}

/// The next bytes of a file. The pieces of one file come together, and in order.
pub struct FileChunk<'a> {
    /// It is of an xlog otherwise.
    pub is_snapshot: bool,
    /// The number in the file's name. No name is sent, so none can lead out of the backup.
    pub signature: u64,
    pub bytes: &'a [u8],
}

impl<'a> FileChunk<'a> {
    pub fn encode(&self, sync: SyncId, out: &mut Vec<u8>) {
        frame::put(out, &Header { sync, ..Header::of(Kind::FETCH_SNAPSHOT) }, |out| {
            out.map(1).uint(key::FILES).array(3);
            out.bool(self.is_snapshot).uint(self.signature).bin(self.bytes);
        });
    }

    pub fn decode(body: &'a [u8]) -> Result<Self> {
        let (_, chunk) = msgpack::pairs(body).next().ok_or(Malformed)?;
        let (is_snapshot, signature, bytes): (_, _, &Bytes) =
            msgpack::deserialize(chunk).map_err(|_| Malformed)?;
        Ok(Self { is_snapshot, signature, bytes })
    }
}

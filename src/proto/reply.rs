//! Replies to clients, in the fixed-width layout that real clients depend on.

use super::msgpack::{self, Encode};
use super::{Error, Kind, Result, SyncId, auth, frame, key};

/// Version 3 has every request that lycosa serves. The optional features are listed apart.
const PROTOCOL_VERSION: u8 = 3;

/// What a reply's header says.
#[derive(Debug, Clone, Copy)]
pub struct Reply {
    pub sync: SyncId,
    /// Clients reload the schema when this moves.
    pub schema_version: u64,
}

impl Reply {
    #[inline]
    fn frame<T>(self, kind: Kind, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        frame::put_with(out, |out| {
            out.raw(&[0x83, key::TYPE as u8, 0xce]).raw(&kind.0.to_be_bytes());
            out.raw(&[key::SYNC as u8, 0xcf]).raw(&self.sync.0.to_be_bytes());
            out.raw(&[key::SCHEMA_VERSION as u8, 0xcf]).raw(&self.schema_version.to_be_bytes());
            body(out)
        })
    }

    pub fn ok(self, out: &mut Vec<u8>) {
        self.with_body(out, |out| _ = out.map(0));
    }

    pub fn with_body(self, out: &mut Vec<u8>, body: impl FnOnce(&mut Vec<u8>)) {
        self.frame(Kind::OK, out, body);
    }

    pub fn error(self, error: &Error, out: &mut Vec<u8>) {
        self.frame(Kind::error(error.code), out, |out| error.encode_body(out));
    }

    /// Answers ID.
    pub fn features(self, out: &mut Vec<u8>) {
        self.with_body(out, |out| {
            out.map(3).uint(key::PROTOCOL_VERSION).uint(PROTOCOL_VERSION);
            out.uint(key::FEATURES).array(0).uint(key::AUTH_TYPE).str(auth::METHOD);
        });
    }

    /// Answers with one value or none.
    pub fn value(self, value: Option<&[u8]>, out: &mut Vec<u8>) {
        self.data(out, |data| {
            value.into_iter().for_each(|value| data.push(value));
            Ok(())
        });
    }

    /// Answers with the values that `fill` pushes, or with its error in their place.
    #[inline]
    pub fn data(self, out: &mut Vec<u8>, fill: impl FnOnce(&mut Data) -> Result<()>) {
        let start = out.len();
        let filled = self.frame(Kind::OK, out, |out| {
            out.raw(&[0x81, key::DATA as u8, 0xdd, 0, 0, 0, 0]);
            let mut data = Data { start: out.len(), count: 0, out };
            fill(&mut data)?;
            data.out[data.start - 4..data.start].copy_from_slice(&data.count.to_be_bytes());
            Ok(())
        });
        if let Err(error) = filled {
            out.truncate(start);
            self.error(&error, out);
        }
    }
}

/// The values of a reply that is being written.
pub struct Data<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    count: u32,
}

impl Data<'_> {
    pub fn push(&mut self, value: &[u8]) {
        self.out.raw(value);
        self.count += 1;
    }

    pub fn size(&self) -> usize {
        self.out.len() - self.start
    }
}

/// The encoded array of values in a reply's body.
pub fn data_of(body: &[u8]) -> Result<&[u8]> {
    let mut data = None;
    msgpack::body_entries(body, |key, reader| {
        let value = reader.value()?;
        if key == key::DATA {
            data = Some(value);
        }
        Ok(())
    })?;
    data.ok_or_else(|| Error::missing_field("DATA"))
}

//! Replies to clients, in the fixed-width layout that real clients depend on.

use super::msgpack::{self, Encode};
use super::{Error, Kind, Result, SyncId, auth, frame, key};

/// The version that brought the last of [`FEATURES`].
const PROTOCOL_VERSION: u8 = 9;
/// Streams, transactions, the error extension, watchers, pagination, names for ids, WATCH_ONCE,
/// `is_sync` in BEGIN and COMMIT.
const FEATURES: [u8; 8] = [0, 1, 2, 3, 4, 5, 6, 11];

/// The offsets of these two values in a reply's header.
const KIND_AT: usize = 3;
const SYNC_AT: usize = 9;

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
        let mut header = [0; 27];
        header[..KIND_AT].copy_from_slice(&[0x83, key::TYPE as u8, 0xce]);
        header[KIND_AT..7].copy_from_slice(&kind.0.to_be_bytes());
        header[7..SYNC_AT].copy_from_slice(&[key::SYNC as u8, 0xcf]);
        header[SYNC_AT..17].copy_from_slice(&self.sync.0.to_be_bytes());
        header[17..19].copy_from_slice(&[key::SCHEMA_VERSION as u8, 0xcf]);
        header[19..].copy_from_slice(&self.schema_version.to_be_bytes());
        frame::put_with(out, |out| body(out.raw(&header)))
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

    /// Sends a value ahead of the reply.
    pub fn push(self, value: &[u8], out: &mut Vec<u8>) {
        self.frame(Kind::CHUNK, out, |out| _ = out.map(1).uint(key::DATA).array(1).raw(value));
    }

    /// Answers ID.
    pub fn features(self, out: &mut Vec<u8>) {
        self.with_body(out, |out| {
            out.map(3).uint(key::PROTOCOL_VERSION).uint(PROTOCOL_VERSION);
            out.uint(key::FEATURES).array(FEATURES.len()).raw(&FEATURES);
            out.uint(key::AUTH_TYPE).str(auth::METHOD);
        });
    }

    /// Answers with one value or none.
    pub fn value(self, value: Option<&[u8]>, out: &mut Vec<u8>) {
        self.data(out, |data| {
            if let Some(value) = value {
                data.push(value);
            }
            Ok(())
        });
    }

    /// Answers with the values that `fill` pushes, or with its error in their place.
    #[inline]
    pub fn data(self, out: &mut Vec<u8>, fill: impl FnOnce(&mut Data) -> Result<()>) {
        if let Err(error) = self.try_data(out, fill) {
            self.error(&error, out);
        }
    }

    /// If `fill` fails, this leaves `out` as it was.
    #[inline]
    pub fn try_data(
        self,
        out: &mut Vec<u8>,
        fill: impl FnOnce(&mut Data) -> Result<()>,
    ) -> Result<()> {
        let start = out.len();
        let filled = self.frame(Kind::OK, out, |out| {
            let map = out.len();
            out.map(1).uint(key::DATA);
            let mut data = Data::begin(out);
            fill(&mut data)?;
            if let Some(position) = data.end() {
                out[map] += 1;
                out.uint(key::POSITION).str(position);
            }
            Ok(())
        });
        filled.inspect_err(|_| out.truncate(start))
    }
}

/// The values of a reply that is being written.
pub struct Data<'a> {
    out: &'a mut Vec<u8>,
    start: usize,
    count: u32,
    /// The page ends here, if that was asked for.
    pub position: Option<String>,
}

impl<'a> Data<'a> {
    /// The array of the values that `fill` pushes.
    pub fn collect(fill: impl FnOnce(&mut Data) -> Result<()>) -> Result<Vec<u8>> {
        let mut array = Vec::new();
        Self::append(&mut array, fill)?;
        Ok(array)
    }

    /// This is like [`collect`](Self::collect), into `out`. Returns the position, if there is one.
    #[inline]
    pub fn append(
        out: &mut Vec<u8>,
        fill: impl FnOnce(&mut Data) -> Result<()>,
    ) -> Result<Option<String>> {
        let mut data = Data::begin(out);
        fill(&mut data)?;
        Ok(data.end())
    }

    #[inline]
    fn begin(out: &'a mut Vec<u8>) -> Self {
        out.raw(&[0xdd, 0, 0, 0, 0]);
        Self { start: out.len(), count: 0, out, position: None }
    }

    #[inline]
    fn end(self) -> Option<String> {
        self.out[self.start - 4..self.start].copy_from_slice(&self.count.to_be_bytes());
        self.position
    }

    #[inline]
    pub fn push(&mut self, value: &[u8]) {
        self.out.raw(value);
        self.count += 1;
    }

    /// Pushes one array of the values that `fill` pushes, and then its position, if it has one.
    pub fn push_list(&mut self, fill: impl FnOnce(&mut Data) -> Result<()>) -> Result<()> {
        let mut list = Data::begin(self.out);
        fill(&mut list)?;
        self.count += 1;
        if let Some(position) = list.end() {
            self.push(Vec::new().str(position));
        }
        Ok(())
    }

    pub fn clear(&mut self) {
        self.out.truncate(self.start);
        self.count = 0;
    }

    /// What has been pushed so far, encoded.
    pub fn values(&self) -> &[u8] {
        &self.out[self.start..]
    }

    pub fn size(&self) -> usize {
        self.out.len() - self.start
    }
}

/// Tells a watcher the value of `name`, or that it has none.
pub fn event(sync: SyncId, name: &str, value: Option<&[u8]>, out: &mut Vec<u8>) {
    frame::put_with(out, |out| {
        out.map(2).uint(key::TYPE).uint(Kind::EVENT.0).uint(key::SYNC).uint(sync.0);
        out.map(1 + value.iter().len()).uint(key::EVENT_KEY).str(name);
        if let Some(value) = value {
            out.uint(key::EVENT_DATA).raw(value);
        }
    });
}

/// Gives the sync of each reply that a [`Reply`] has written, and whether it is an error. Pushes are left out.
#[inline]
pub fn outcomes(mut replies: &[u8]) -> impl Iterator<Item = (SyncId, bool)> {
    let headers = std::iter::from_fn(move || {
        let (len, rest) = replies.get(1..)?.split_first_chunk()?;
        let (frame, rest) = rest.split_at_checked(u32::from_be_bytes(*len) as usize)?;
        replies = rest;
        let (kind, sync) =
            (frame.get(KIND_AT..)?.first_chunk()?, frame.get(SYNC_AT..)?.first_chunk()?);
        Some((Kind(u32::from_be_bytes(*kind)), SyncId(u64::from_be_bytes(*sync))))
    });
    headers.filter(|(kind, _)| *kind != Kind::CHUNK).map(|(kind, sync)| (sync, kind != Kind::OK))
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

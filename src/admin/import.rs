//! Writing JSON lines into spaces: the counterpart of `lycosa export`.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::io::{BufRead, Read};
use std::num::NonZeroU64;
use std::slice;

use serde::Deserialize;
use serde_json::json;

use super::json::{Encoded, from_hex, with_exact_integers};
use super::tuples::writing;
use super::{CALL_TIMEOUT, Session, invalid};
use crate::proto::msgpack::{self, NIL, Reader};
use crate::proto::{Code, Dml, Header, Kind, Row, SpaceId, StreamId, SyncId, Write, frame};
use crate::storage::progress::{Progress, Unit};
use crate::typed::{Error, Result};

/// The lines that are written together, and their bytes.
const WINDOW: (usize, usize) = (512, 1 << 20);
const MAX_LINE_LEN: u64 = 1 << 30;

/// How lines are imported.
#[derive(Debug)]
pub struct Import {
    /// Every tuple goes into this space. A line may then be a bare array.
    pub space: Option<String>,
    /// If this is false, a key that is taken is an error.
    pub replaces: bool,
}

/// How far an import has come.
#[derive(Debug, Default, Clone, Copy)]
struct Imported {
    /// Acknowledged.
    tuples: u64,
    /// Read from the input.
    bytes: u64,
}

#[derive(Default, Deserialize)]
struct Line {
    space: Option<SpaceId>,
    name: Option<String>,
    tuple: Option<Encoded>,
    hex: Option<String>,
}

impl Line {
    fn parse(text: &str) -> Result<Self> {
        let text = &*with_exact_integers(text);
        let line = match text.starts_with('[') {
            true => serde_json::from_str(text).map(|tuple| Self { tuple, ..Self::default() }),
            false => serde_json::from_str(text),
        };
        // The parser counts this line as the first.
        line.map_err(|error| {
            invalid(error.to_string().replace(" at line 1 column ", " at column "))
        })
    }

    fn into_tuple(self) -> Result<Vec<u8>> {
        let tuple = self.tuple.map(|tuple| tuple.0).or_else(|| from_hex(&self.hex?));
        tuple
            .filter(|tuple| Reader::new(tuple).array().is_ok())
            .ok_or_else(|| invalid("it needs a \"tuple\" that is an array, or its \"hex\""))
    }
}

/// How a line names its space.
enum Place {
    Name(String),
    Id(SpaceId),
}

/// A line that has been read.
struct Queued {
    number: u64,
    space: Place,
    write: Write<'static>,
}

struct Importer<'a> {
    session: &'a mut Session,
    options: &'a Import,
    /// The server has transactions that need no option, as Tarantool's do.
    is_lycosa: bool,
    /// It has none across its replica sets.
    is_router: bool,
    /// The ids hold for this schema version, which the requests carry, since an id may pass to another space.
    ids: (u64, HashMap<String, SpaceId>),
    /// The number is their size in bytes.
    queued: (Vec<Queued>, usize),
    progress: Imported,
}

impl Session {
    /// Stops at the first line that fails. All lines before it are written, and none after it,
    /// except through a router.
    /// `size` is that of the input. Returns the number of tuples.
    pub async fn import(
        &mut self,
        mut input: impl BufRead,
        options: &Import,
        size: Option<u64>,
    ) -> Result<u64> {
        let mut progress =
            Progress::new("importing", if size.is_some() { Unit::Bytes } else { Unit::Rows }, size);
        let ballot = self.remote.ballot().await?;
        let mut importer = Importer {
            is_lycosa: ballot.is_lycosa,
            is_router: ballot.shard_index.is_some(),
            session: self,
            options,
            ids: Default::default(),
            queued: Default::default(),
            progress: Imported::default(),
        };
        let mut line = String::new();
        for number in 1.. {
            line.clear();
            let queued = match input.by_ref().take(MAX_LINE_LEN).read_line(&mut line) {
                Ok(0) => break,
                Ok(_) => importer.queue(number, &line),
                Err(error) => Err(invalid(format!("cannot read it: {error}"))),
            };
            if queued.is_err()
                || importer.queued.0.len() >= WINDOW.0
                || importer.queued.1 >= WINDOW.1
            {
                importer.send().await?;
                progress.reach(size.map_or(importer.progress.tuples, |_| importer.progress.bytes));
            }
            queued.map_err(|error| importer.failure(number, error))?;
        }
        importer.send().await.map(|()| importer.progress.tuples)
    }
}

impl Importer<'_> {
    fn failure(&self, number: u64, error: Error) -> Error {
        error.within(format_args!("line {number}, with {} tuples imported", self.progress.tuples))
    }

    fn queue(&mut self, number: u64, text: &str) -> Result<()> {
        self.progress.bytes += text.len() as u64;
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Ok(());
        }
        let line = Line::parse(text)?;
        // The name first, since a space that has been made anew has another id.
        let space = match self.options.space.as_ref().or(line.name.as_ref()) {
            Some(name) => Place::Name(name.clone()),
            None => {
                Place::Id(line.space.ok_or_else(|| invalid("it names no space; give --space"))?)
            }
        };
        let tuple = line.into_tuple()?;
        self.queued.1 += tuple.len();
        self.queued.0.push(Queued { number, space, write: writing(tuple, self.options.replaces) });
        Ok(())
    }

    async fn id_of(&mut self, space: &Place) -> Result<SpaceId> {
        let name = match space {
            Place::Name(name) => name,
            Place::Id(id) => return Ok(*id),
        };
        if self.ids.1.is_empty() {
            self.ids.0 = self.control(Kind::PING, None).await?.header.schema_version;
        }
        if !self.ids.1.contains_key(name) {
            self.ids.1.insert(name.clone(), self.session.space_id(name).await?);
        }
        Ok(self.ids.1[name])
    }

    /// Lines go as one transaction, so that none is written after one that fails. If it is refused, they go one by one.
    async fn send(&mut self) -> Result<()> {
        let (lines, _) = std::mem::take(&mut self.queued);
        let (Some(first), Some(last)) = (lines.first(), lines.last()) else { return Ok(()) };
        if self.is_router {
            let mut rest = &lines[..];
            while !rest.is_empty() {
                let len = self
                    .count_distinct(rest)
                    .await
                    .map_err(|error| self.failure(rest[0].number, error))?;
                self.send_to_router(&rest[..len]).await?;
                rest = &rest[len..];
            }
            return Ok(());
        }
        if self.is_lycosa {
            let is_written = self.send_together(&lines).await.map_err(|error| {
                let (first, last, count) = (first.number, last.number, self.progress.tuples);
                error.within(format_args!(
                    "lines {first} to {last}, with {count} tuples imported before them"
                ))
            })?;
            if is_written {
                self.progress.tuples += lines.len() as u64;
                return Ok(());
            }
        }
        for line in &lines {
            let sent = loop {
                match self.write(slice::from_ref(line), None).await {
                    Err(error) if error.is(Code::WRONG_SCHEMA_VERSION) => {
                        self.ids = Default::default()
                    }
                    sent => break sent,
                }
            };
            sent.map_err(|error| self.failure(line.number, error))?;
            self.progress.tuples += 1;
        }
        Ok(())
    }

    /// How many lines come before the first whose key repeats. A router may run those that it has in any order.
    async fn count_distinct(&mut self, lines: &[Queued]) -> Result<usize> {
        let (mut key_fields, mut seen) = (HashMap::new(), HashSet::new());
        for (count, Queued { space, write, .. }) in lines.iter().enumerate() {
            let id = match self.id_of(space).await {
                Err(_) if count > 0 => return Ok(count),
                id => id?,
            };
            if let Entry::Vacant(entry) = key_fields.entry(id) {
                let index =
                    self.session.select_json(("_vindex", None), &json!([id.0, 0])).await?.pop();
                let parts =
                    index.and_then(|index| index[5].as_array().cloned()).unwrap_or_default();
                entry.insert(Vec::from_iter(
                    parts.iter().filter_map(|it| it["field"].as_u64().or(it[0].as_u64())),
                ));
            }
            let value = |field: &u64| msgpack::items(write.offered_tuple()?).nth(*field as usize);
            let key: Vec<_> = key_fields[&id].iter().map(value).collect();
            // A sequence gives each null another key.
            if !key.contains(&Some(NIL)) && !seen.insert((id, key)) {
                return Ok(count);
            }
        }
        Ok(lines.len())
    }

    /// The lines go to different replica sets at once, so some after one that fails may be written too.
    async fn send_to_router(&mut self, lines: &[Queued]) -> Result<()> {
        let mut left = Vec::from_iter(lines);
        while !left.is_empty() {
            let requests = self.requests(left.iter().copied(), None).await;
            let requests = requests.map_err(|error| self.failure(left[0].number, error))?;
            let replies = self.exchange_all(requests, left.len()).await?;
            let refusals = replies
                .into_iter()
                .filter_map(|it| Some((it.header.sync.0, it.into_result().err()?)));
            let refusals: BTreeMap<_, _> = refusals.collect();
            self.progress.tuples += (left.len() - refusals.len()) as u64;
            left.retain(|line| refusals.contains_key(&line.number));
            if let Some((number, error)) =
                refusals.into_iter().find(|(_, it)| it.code != Code::WRONG_SCHEMA_VERSION)
            {
                let (error, last) = (self.session.explain(error), lines[lines.len() - 1].number);
                return Err(self.failure(
                    number,
                    error.within(format_args!("none after line {last} was sent")),
                ));
            }
            if !left.is_empty() {
                self.ids = Default::default();
            }
        }
        Ok(())
    }

    /// Gives false if nothing has been written. After an error that is not known.
    async fn send_together(&mut self, lines: &[Queued]) -> Result<bool> {
        let stream = Some(StreamId(NonZeroU64::MIN));
        let begun = self.control(Kind::BEGIN, stream).await;
        if begun.is_err() || self.write(lines, stream).await.is_err() {
            return self.control(Kind::ROLLBACK, stream).await.map(|_| false);
        }
        match self.control(Kind::COMMIT, stream).await {
            Err(error)
                if [Code::TRANSACTION_CONFLICT, Code::MEMORY_ISSUE]
                    .iter()
                    .any(|it| error.is(*it)) =>
            {
                Ok(false)
            }
            committed => committed.map(|_| true),
        }
    }

    async fn control(&mut self, kind: Kind, stream: Option<StreamId>) -> Result<Row> {
        let mut request = Vec::new();
        frame::put_with(&mut request, |out| {
            Header { stream, ..Header::of(kind) }.encode_request(out)
        });
        self.exchange(request, 1).await
    }

    async fn write(&mut self, lines: &[Queued], stream: Option<StreamId>) -> Result<()> {
        let requests = self.requests(lines.iter(), stream).await?;
        self.exchange(requests, lines.len()).await.map(drop)
    }

    async fn requests(
        &mut self,
        lines: impl Iterator<Item = &Queued>,
        stream: Option<StreamId>,
    ) -> Result<Vec<u8>> {
        let mut requests = Vec::new();
        for Queued { number, space, write } in lines {
            let dml = Dml { space: self.id_of(space).await?, write: write.clone() };
            let (sync, schema_version) = (SyncId(*number), self.ids.0);
            let header = Header { sync, schema_version, stream, ..Header::of(dml.kind()) };
            frame::put_with(&mut requests, |out| {
                header.encode_request(out);
                dml.encode_body(out);
            });
        }
        Ok(requests)
    }

    /// Reads all `count` replies, at least one. Gives the first refusal, or else the last reply.
    async fn exchange(&mut self, requests: Vec<u8>, count: usize) -> Result<Row> {
        let replies = self.exchange_all(requests, count).await?.into_iter().map(Row::into_result);
        let reply = replies.reduce(Result::and).expect("there is at least one");
        reply.map_err(|error| self.session.explain(error))
    }

    async fn exchange_all(&mut self, requests: Vec<u8>, count: usize) -> Result<Vec<Row>> {
        let connection = &mut self.session.remote.connection;
        connection.outbox.buffer = requests;
        let receive = async {
            let mut replies = Vec::with_capacity(count);
            while replies.len() < count {
                match connection.inbox.buffered_reply()? {
                    Some(reply) => replies.push(reply),
                    None => connection.inbox.fill(CALL_TIMEOUT).await?,
                }
            }
            Ok(replies)
        };
        let ((), replies) = tokio::try_join!(connection.outbox.flush(CALL_TIMEOUT), receive)?;
        Ok(replies)
    }
}

//! Writing the tuples of an import in batches, so that none is written after one that fails.

use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap, HashSet};
use std::slice;

use serde_json::json;

use crate::admin::batches::{STREAM, put_write};
use crate::admin::tuples::writing;
use crate::admin::{Session, invalid};
use crate::proto::msgpack::{self, NIL};
use crate::proto::{Code, Dml, Header, Kind, SpaceId, StreamId, SyncId, Write};
use crate::typed::{Error, Result};

/// The lines that are written together, and their bytes.
const WINDOW: (usize, usize) = (512, 1 << 20);

/// How a line names its space.
pub enum Place {
    Name(String),
    Id(SpaceId),
}

/// A line that has been read.
struct Queued {
    number: u64,
    space: Place,
    write: Write<'static>,
}

pub struct Writer<'a> {
    session: &'a mut Session,
    replaces: bool,
    /// The server has transactions that need no option, as Tarantool's do.
    is_lycosa: bool,
    /// It has none across its replica sets.
    is_router: bool,
    /// The ids hold for this schema version, which the requests carry, since an id may pass to another space.
    ids: (u64, HashMap<String, SpaceId>),
    /// The number is their size in bytes.
    queued: (Vec<Queued>, usize),
    count: u64,
}

impl<'a> Writer<'a> {
    pub async fn new(session: &'a mut Session, replaces: bool) -> Result<Self> {
        let ballot = session.remote.ballot().await?;
        let (is_lycosa, is_router) = (ballot.is_lycosa, ballot.shard_index.is_some());
        let (ids, queued, count) = Default::default();
        Ok(Self { session, replaces, is_lycosa, is_router, ids, queued, count })
    }

    /// How many tuples have been acknowledged.
    pub fn count(&self) -> u64 {
        self.count
    }

    fn failure(&self, number: u64, error: Error) -> Error {
        let error =
            error.within(format_args!("line {number}, with {} tuples imported", self.count));
        match error.is(Code::TUPLE_FOUND) && !self.replaces {
            true => error.advising(
                "correct the line, or give --replace to overwrite the tuple with its primary key",
            ),
            false => error,
        }
    }

    fn failure_among(&self, first: &Queued, last: &Queued, error: Error) -> Error {
        let (first, last, count) = (first.number, last.number, self.count);
        error.within(format_args!(
            "lines {first} to {last}, with {count} tuples imported before them"
        ))
    }

    /// Queues the row of a line, or fails with what is wrong with it once the earlier ones are written. Gives whether
    /// it has sent a batch.
    pub async fn push(
        &mut self,
        number: u64,
        row: Result<(Place, Vec<u8>), String>,
    ) -> Result<bool> {
        let (space, tuple) = match row {
            Ok(row) => row,
            Err(problem) => {
                self.send().await?;
                return Err(self.failure(number, invalid(problem)));
            }
        };
        self.queued.1 += tuple.len();
        self.queued.0.push(Queued { number, space, write: writing(tuple, self.replaces) });
        let is_full = self.queued.0.len() >= WINDOW.0 || self.queued.1 >= WINDOW.1;
        if is_full {
            self.send().await?;
        }
        Ok(is_full)
    }

    async fn id_of(&mut self, space: &Place) -> Result<SpaceId> {
        let name = match space {
            Place::Name(name) => name,
            Place::Id(id) => return Ok(*id),
        };
        if self.ids.1.is_empty() {
            self.ids.0 = self.session.control(Kind::PING, None).await?.header.schema_version;
        }
        if !self.ids.1.contains_key(name) {
            self.ids.1.insert(name.clone(), self.session.space_id(name).await?);
        }
        Ok(self.ids.1[name])
    }

    /// Lines go as one transaction, so that none is written after one that fails. If it is refused, they go one by one.
    pub async fn send(&mut self) -> Result<()> {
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
                let error = self.failure_among(first, last, error);
                error.advising("either all of these lines are written or none, so look one up before you go on")
            })?;
            if is_written {
                self.count += lines.len() as u64;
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
            self.count += 1;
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
            let replies =
                self.session.exchange_all(requests, left.len()).await.map_err(|error| {
                    let error = self.failure_among(&lines[0], &lines[lines.len() - 1], error);
                    error.advising("any of these lines may be written")
                })?;
            let refusals = replies
                .into_iter()
                .filter_map(|it| Some((it.header.sync.0, it.into_result().err()?)));
            let refusals: BTreeMap<_, _> = refusals.collect();
            self.count += (left.len() - refusals.len()) as u64;
            let refusals = Vec::from_iter(
                refusals
                    .into_iter()
                    .filter_map(|(at, error)| Some((*left.get(at as usize)?, error))),
            );
            left = refusals.iter().map(|(line, _)| *line).collect();
            if let Some((&Queued { number, .. }, error)) =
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
        let stream = Some(STREAM);
        let begun = self.session.control(Kind::BEGIN, stream).await;
        if begun.is_err() || self.write(lines, stream).await.is_err() {
            return self.session.control(Kind::ROLLBACK, stream).await.map(|_| false);
        }
        match self.session.control(Kind::COMMIT, stream).await {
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

    async fn write(&mut self, lines: &[Queued], stream: Option<StreamId>) -> Result<()> {
        let requests = self.requests(lines.iter(), stream).await?;
        self.session.exchange(requests, lines.len()).await.map(drop)
    }

    async fn requests(
        &mut self,
        lines: impl Iterator<Item = &Queued>,
        stream: Option<StreamId>,
    ) -> Result<Vec<u8>> {
        let mut requests = Vec::new();
        for (at, Queued { space, write, .. }) in (0..).zip(lines) {
            let dml = Dml { space: self.id_of(space).await?, write: write.clone() };
            // Several rows may be on one line, so a reply is told by the row's place.
            let (sync, schema_version) = (SyncId(at), self.ids.0);
            put_write(
                &dml,
                Header { sync, schema_version, stream, ..Header::default() },
                &mut requests,
            );
        }
        Ok(requests)
    }
}

//! Writing JSON lines into spaces: the counterpart of `lycosa export`.

use std::collections::HashMap;
use std::io::{BufRead, Read};

use serde::Deserialize;

use super::json::{Encoded, from_hex};
use super::tuples::writing;
use super::{CALL_PATIENCE, Session, invalid};
use crate::proto::msgpack::Reader;
use crate::proto::{Dml, Header, SpaceId, SyncId, frame};
use crate::storage::progress::{Progress, Unit};
use crate::typed::{Error, Result};

/// The requests that are sent before their replies are read, and their bytes.
const WINDOW: (usize, usize) = (512, 1 << 20);
const MAX_LINE_LEN: u64 = 1 << 30;

/// How lines are imported.
#[derive(Debug)]
pub struct Import {
    /// Where every tuple goes. A line may then be a bare array.
    pub space: Option<String>,
    /// Otherwise a key that is taken is an error.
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

struct Importer<'a> {
    session: &'a mut Session,
    options: &'a Import,
    ids: HashMap<String, SpaceId>,
    /// Requests that have not been sent.
    queued: (usize, Vec<u8>),
    progress: Imported,
}

impl Session {
    /// Stops at the first line that fails. A few hundred lines after it may have been written too.
    /// `size` is that of the input. Returns the number of tuples.
    pub async fn import(
        &mut self,
        mut input: impl BufRead,
        options: &Import,
        size: Option<u64>,
    ) -> Result<u64> {
        let mut progress =
            Progress::new("importing", if size.is_some() { Unit::Bytes } else { Unit::Rows }, size);
        let mut importer = Importer {
            session: self,
            options,
            ids: HashMap::new(),
            queued: Default::default(),
            progress: Imported::default(),
        };
        let mut line = String::new();
        for number in 1.. {
            line.clear();
            let queued = match input.by_ref().take(MAX_LINE_LEN).read_line(&mut line) {
                Ok(0) => break,
                Ok(_) => importer.queue(number, &line).await,
                Err(error) => Err(invalid(format!("cannot read it: {error}"))),
            };
            if queued.is_err()
                || importer.queued.0 >= WINDOW.0
                || importer.queued.1.len() >= WINDOW.1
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

    async fn queue(&mut self, number: u64, text: &str) -> Result<()> {
        self.progress.bytes += text.len() as u64;
        let text = text.trim_start_matches('\u{feff}').trim();
        if text.is_empty() {
            return Ok(());
        }
        let line = Line::parse(text)?;
        // The name first, since a space that has been made anew has another id.
        let space = match self.options.space.as_ref().or(line.name.as_ref()) {
            Some(name) => self.id_of(name).await?,
            None => line.space.ok_or_else(|| invalid("it names no space; give --space"))?,
        };
        let dml = Dml { space, write: writing(line.into_tuple()?, self.options.replaces) };
        frame::put(
            &mut self.queued.1,
            &Header { sync: SyncId(number), ..Header::of(dml.kind()) },
            |out| dml.encode_body(out),
        );
        self.queued.0 += 1;
        Ok(())
    }

    async fn id_of(&mut self, name: &str) -> Result<SpaceId> {
        if !self.ids.contains_key(name) {
            self.ids.insert(name.to_owned(), self.session.space_id(name).await?);
        }
        Ok(self.ids[name])
    }

    async fn send(&mut self) -> Result<()> {
        let ((count, requests), mut first) = (std::mem::take(&mut self.queued), None::<(u64, _)>);
        let connection = &mut self.session.remote.connection;
        connection.outbox.buffer = requests;
        let receive = async {
            for _ in 0..count {
                let reply = loop {
                    match connection.inbox.buffered_reply()? {
                        Some(reply) => break reply,
                        None => connection.inbox.fill(CALL_PATIENCE).await?,
                    }
                };
                match (reply.header.sync.0, reply.into_result()) {
                    (_, Ok(_)) => self.progress.tuples += 1,
                    (number, Err(error))
                        if first.as_ref().is_none_or(|(first, _)| number < *first) =>
                    {
                        first = Some((number, error))
                    }
                    _ => {}
                }
            }
            Ok(())
        };
        let sent = tokio::try_join!(connection.outbox.flush(CALL_PATIENCE), receive);
        match first {
            Some((number, error)) => Err(self.failure(number, self.session.explain(error))),
            None => sent.map(drop).map_err(|error| {
                Error::from(error)
                    .within(format_args!("with {} tuples imported", self.progress.tuples))
            }),
        }
    }
}

//! The Streamer: feeds an embedded node's change streams, on a thread of its own.
//!
//! Each stream is a task with a position. It reads the shared history while that reaches back far
//! enough, and the xlogs otherwise, or always if it gives requests. So a slow consumer is only a position further back.

mod spool;

use std::sync::Arc;
use std::time::Instant;

use actix::prelude::*;
use futures_util::future::BoxFuture;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::published::Published;
use super::threads::DeathGuard;
use crate::changes::{
    CHUNK_SIZE, Change, ChangeEvent, Chunks, Content, EVENT_SIZE, History, Reader, Recent,
};
use crate::proto::Vclock;
use crate::storage::files::{Cursor, FileError, Step, WalMode, WalPosition};
use crate::storage::{Shape, Tuple};
use crate::txn::Environment;
use crate::typed::{Error, ErrorKind, Result};
use spool::Spool;

/// The bytes that all spools may take of the log's disk. A larger one goes through alone.
const SPOOL_ROOM: usize = 1 << 30;

/// Starts a stream. `seat` is given back when it ends.
#[derive(Message)]
#[rtype(result = "()")]
pub struct OpenStream {
    pub reader: Reader,
    pub content: Option<Content>,
    pub out: Chunks,
    pub seat: OwnedSemaphorePermit,
    /// This counts the breaks in the history that the stream is to follow.
    pub breaks: u64,
}

/// Runs a task that passes events to one of the host's actors. It is dropped when the node stops.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Forward(pub BoxFuture<'static, ()>);

pub struct Streamer {
    node: Arc<Published>,
    history: watch::Receiver<History>,
    spool_room: Arc<Semaphore>,
    _death_guard: DeathGuard,
}

impl Streamer {
    pub fn new(node: Arc<Published>, history: watch::Receiver<History>) -> Self {
        Self {
            _death_guard: node.death_guard("Streamer"),
            node,
            history,
            spool_room: Semaphore::new(SPOOL_ROOM).into(),
        }
    }
}

impl Actor for Streamer {
    type Context = Context<Self>;
}

impl Handler<OpenStream> for Streamer {
    type Result = ();

    fn handle(
        &mut self,
        OpenStream { reader, content, out, seat, breaks }: OpenStream,
        _: &mut Context<Self>,
    ) {
        let feed = Feed {
            node: self.node.clone(),
            history: self.history.clone(),
            spool_room: self.spool_room.clone(),
            out: out.clone(),
            breaks,
        };
        // The stream gets a task of its own, since the actor's context would poll every stream whenever one wakes.
        actix_rt::spawn(async move {
            let _seat = seat;
            tokio::select! {
                Err(failure) = feed.run(reader, content) => drop(out.send(Err(failure)).await),
                () = out.closed() => {}
            }
        });
    }
}

impl Handler<Forward> for Streamer {
    type Result = ();

    fn handle(&mut self, Forward(task): Forward, _: &mut Context<Self>) {
        actix_rt::spawn(task);
    }
}

impl From<FileError> for Error {
    fn from(error: FileError) -> Self {
        match error {
            FileError::Cancelled => Self::stopped(),
            error => Self::new(ErrorKind::Disk, error.to_string()),
        }
    }
}

struct Feed {
    node: Arc<Published>,
    history: watch::Receiver<History>,
    spool_room: Arc<Semaphore>,
    out: Chunks,
    breaks: u64,
}

impl Feed {
    async fn run(
        mut self,
        mut reader: Reader,
        content: Option<Content>,
    ) -> Result<std::convert::Infallible> {
        if let Some(content) = content {
            self.send_content(content, &reader).await?;
        }
        let (mut cursor, mut outcome) = (None, Ok(()));
        loop {
            // What was read before a failure still counts.
            let events = reader.take(Instant::now());
            if !events.is_empty() {
                self.send(events).await?;
            }
            outcome?;
            // Nothing more is read while the consumer has a chunk waiting.
            drop(self.out.reserve().await);
            let (config, reached) = (self.node.config(), &reader.position.vclock);
            let needs_log =
                config.wal_mode != WalMode::None && reader.needs_log(&config.wal_without_old_rows);
            let recent = match &*self.history.borrow_and_update() {
                history if history.breaks != self.breaks => {
                    return Err(reader.gone("this node has joined its replica set again"));
                }
                history if needs_log && !reached.covers(history.end()) => {
                    Recent::Before(history.end().clone().into())
                }
                history => history.after(reached),
            };
            outcome = match recent {
                Recent::Batches(batches) if batches.is_empty() => {
                    self.await_news(reader.announcement_due()).await
                }
                Recent::Batches(batches) => {
                    cursor = None;
                    batches.iter().try_for_each(|batch| reader.read_batch(batch))
                }
                Recent::Before(start) => {
                    let outcome;
                    (reader, outcome) = self.read_log(reader, cursor.take(), *start).await?;
                    outcome.map(|rest| cursor = Some(rest))
                }
            };
            tokio::task::coop::consume_budget().await;
        }
    }

    async fn send(&self, events: Vec<ChangeEvent>) -> Result<()> {
        self.out.send(Ok(events)).await.map_err(|_| Error::stopped())
    }

    async fn await_news(&mut self, at_most_until: Option<Instant>) -> Result<()> {
        let changed = self.history.changed();
        let changed = match at_most_until {
            Some(deadline) => {
                tokio::time::timeout_at(deadline.into(), changed).await.unwrap_or(Ok(()))
            }
            None => changed.await,
        };
        changed.map_err(|_| Error::stopped())
    }

    fn check_has_log(&self, reader: &Reader) -> Result<()> {
        match self.node.config().wal_mode {
            WalMode::None => {
                Err(reader.gone("this node has no log, and keeps only change_buffer_size of them"))
            }
            _ => Ok(()),
        }
    }

    /// The content keeps alive every row that is replaced meanwhile. Once that is more than the history
    /// holds, the rest of it moves to a file.
    async fn send_content(&mut self, mut content: Content, reader: &Reader) -> Result<()> {
        let event = |(shape, tuples): (Arc<Shape>, Vec<Tuple>)| {
            let insert = |tuple| Change::of_effect(shape.clone(), None, Some(tuple));
            vec![ChangeEvent::Content(tuples.into_iter().map(insert).collect())]
        };
        loop {
            let permit = tokio::select! {
                biased;
                _ = self.history.wait_for(|history| !history.has_all_after(&reader.position.vclock)) => break,
                permit = self.out.reserve() => permit.map_err(|_| Error::stopped())?,
            };
            let Some(chunk) = content.next() else { return Ok(()) };
            permit.send(Ok(event(chunk)));
        }
        self.check_has_log(reader)?;
        let room = self.spool_room.try_acquire_many(content.size().min(SPOOL_ROOM) as u32);
        let _room =
            room.map_err(|_| reader.gone("too many consumers are slow to read the content"))?;
        let mut spool = blocking(&self.node, move |node| {
            Spool::write(node.directory()?, content, &node.resources.cancel)
        })
        .await?;
        loop {
            let chunk;
            (chunk, spool) = blocking(&self.node, move |_| Ok((spool.read()?, spool))).await?;
            let Some(chunk) = chunk else { return Ok(()) };
            self.send(event(chunk)).await?;
        }
    }

    /// Reads a chunk of the log, or up to `goal`, from where the history can take over.
    async fn read_log(
        &mut self,
        mut reader: Reader,
        cursor: Option<Cursor>,
        goal: Vclock,
    ) -> Result<(Reader, Result<Cursor>)> {
        self.check_has_log(&reader)?;
        let end = self.node.position();
        // A row is in the file a moment before it has committed.
        let committed = self
            .history
            .wait_for(|history| history.breaks != self.breaks || history.end().covers(&end.vclock));
        committed.await.map(drop).map_err(|_| Error::stopped())?;
        let read = move |node: &Published| {
            let cursor = match cursor {
                Some(cursor) => cursor,
                None => {
                    reader.rewind();
                    reader.learn_decided(&end.vclock, &end.vclock);
                    Cursor::open(node.directory()?.clone(), &reader.position.vclock, &end)?
                }
            };
            let outcome = read_chunk(&mut reader, cursor, &end, &goal);
            Ok((reader, outcome))
        };
        Ok(blocking(&self.node, read).await?)
    }
}

fn read_chunk(
    reader: &mut Reader,
    mut cursor: Cursor,
    end: &WalPosition,
    goal: &Vclock,
) -> Result<Cursor> {
    let mut size = 0;
    while size < CHUNK_SIZE && !reader.position.vclock.covers(goal) {
        match cursor.step(end)? {
            Step::Start(position) => reader.arrive_at(&position)?,
            Step::Rows(rows) => {
                size += rows.size() + rows.len() * EVENT_SIZE;
                reader.read_rows(&rows, cursor.dialect())?;
            }
            // `goal` is no further than `end`, so some rows are missing.
            Step::End => reader.arrive_at(goal)?,
        }
    }
    Ok(cursor)
}

/// Runs file work where it holds up no stream. A panic in it becomes the caller's.
async fn blocking<T: Send + 'static>(
    node: &Arc<Published>,
    work: impl FnOnce(&Published) -> Result<T, FileError> + Send + 'static,
) -> Result<T, FileError> {
    let node = node.clone();
    match tokio::task::spawn_blocking(move || work(&node)).await.map_err(|it| it.try_into_panic()) {
        Ok(result) => result,
        Err(Ok(panic)) => std::panic::resume_unwind(panic),
        Err(Err(_)) => Err(FileError::Cancelled),
    }
}

//! Turning the xlogs into one follower's frames, a bounded turn at a time.

use std::sync::Arc;
use std::task::{Poll, ready};

use super::outflow::Outflow;
use super::{CHUNK_SIZE, Context};
use crate::machine::{Pending, Wire};
use crate::proto::{ReplicaId, Result, Rows, Timestamp, Vclock};
use crate::storage::Dialect;
use crate::storage::files::{Cursor, Directory, FileError, Step, WalPosition};
use crate::txn::Environment;

/// A turn reads at most this many blocks, even if none has rows to send, so that the relay can be ended in between.
const BLOCKS_PER_TURN: usize = 256;

/// Up to this many bytes at the end of the log are read on the relay's own thread. They take about a
/// millisecond, and a hop to another thread would add to the time of each synchronous write.
const MAX_QUICK_READ: u64 = 1 << 20;

/// The log as one follower is to see it.
pub struct Stream {
    cursor: Cursor,
    pub outflow: Outflow,
    own: ReplicaId,
    /// The follower takes the rows to go by these rules. It is `None` if the follower cannot be told otherwise.
    pub dialect: Option<Dialect>,
}

#[derive(Default)]
pub struct Turn {
    pub is_at_end: bool,
    /// The first of its rows that the follower lacks was written at this time.
    pub first_written: Option<Timestamp>,
}

/// A turn that is being taken. It has the stream meanwhile.
pub struct Reading {
    result: Pending<(Box<Stream>, Vec<u8>, Result<Turn>)>,
    /// A cold disk or one huge block may outlast the follower's timeout.
    pub is_slow: bool,
}

impl Reading {
    /// The frames are sent even if the turn ends in an error.
    pub fn poll(&mut self, wire: &mut Wire) -> Poll<Result<(Box<Stream>, Turn)>> {
        let (stream, frames, turn) = ready!(self.result.poll());
        wire.send(frames);
        Poll::Ready(turn.map(|turn| (stream, turn)))
    }
}

impl Stream {
    pub fn open(
        own: ReplicaId,
        outflow: Outflow,
        open: impl FnOnce(Arc<Directory>, &Vclock) -> Result<Cursor, FileError> + Send + 'static,
        cx: &mut Context,
    ) -> Pending<Result<Box<Self>>> {
        cx.work(move |env| {
            let cursor = open(env.directory()?.clone(), outflow.vclock())?;
            outflow.compare(&cursor.stamps_at_start)?;
            Ok(Self { cursor, outflow, own, dialect: None }.into())
        })
    }

    pub fn has_reached(&self, end: &WalPosition) -> bool {
        self.outflow.vclock().covers(&end.vclock)
    }

    /// Takes one turn towards `end`.
    pub fn read(mut self: Box<Self>, end: WalPosition, cx: &mut Context) -> Reading {
        let distance = self.cursor.distance_to(&end).filter(|distance| *distance <= MAX_QUICK_READ);
        let job = move |env: &dyn Environment| {
            let mut frames = Vec::with_capacity(
                2 * distance.map_or(CHUNK_SIZE, |it| CHUNK_SIZE.min(it as usize)),
            );
            let turn = self.take_turn(&end, &mut frames);
            env.resources().shipped.raise(self.outflow.sent().get(self.own));
            (self, frames, turn)
        };
        let is_slow = distance.is_none();
        Reading { result: if is_slow { cx.work(job) } else { cx.run(job) }, is_slow }
    }

    fn take_turn(&mut self, end: &WalPosition, out: &mut Vec<u8>) -> Result<Turn> {
        let mut turn = Turn::default();
        for _ in 0..BLOCKS_PER_TURN {
            match self.cursor.step(end)? {
                Step::Start(position) => {
                    self.outflow.compare(&self.cursor.stamps_at_start)?;
                    self.outflow.arrive_at(&position)?;
                }
                Step::Rows(rows) => {
                    turn.first_written = turn.first_written.or_else(|| self.first_written(&rows));
                    // An xlog from before an upgrade, or from Tarantool, has rows that go by other rules.
                    let dialect = self.cursor.dialect();
                    if let Some(known) = self.dialect.as_mut().filter(|known| **known != dialect) {
                        *known = dialect;
                        dialect.announce(out);
                    }
                    self.outflow.forward(&rows, out)?;
                }
                Step::End => {
                    self.outflow.arrive_at(&end.vclock)?;
                    return Ok(Turn { is_at_end: true, ..turn });
                }
            }
            if out.len() >= CHUNK_SIZE {
                break;
            }
        }
        Ok(turn)
    }

    fn first_written(&self, rows: &Rows) -> Option<Timestamp> {
        let mut shared =
            rows.iter().map(|row| row.header).filter(|row| row.origin != ReplicaId::LOCAL);
        shared.find(|row| row.lsn > self.outflow.vclock().get(row.origin))?.timestamp
    }
}

//! Turning the xlogs into one follower's frames, a bounded turn at a time.

use std::sync::Arc;

use super::{CHUNK_SIZE, Stop};
use crate::actors::{Core, Shipped};
use crate::proto::{ReplicaId, Result, Rows, Timestamp, Vclock};
use crate::replication::outflow::Outflow;
use crate::storage::Dialect;
use crate::storage::files::{Cursor, Directory, FileError, Step, WalPosition};

/// The blocks read in one turn even if none has rows to send, so that the relay can be ended in between.
const BLOCKS_PER_TURN: usize = 256;

/// The log as one follower is to see it.
pub struct Stream {
    cursor: Cursor,
    pub outflow: Outflow,
    own: ReplicaId,
    shipped: Shipped,
    /// What the follower takes the rows for, if it can be told otherwise.
    pub dialect: Option<Dialect>,
}

#[derive(Default)]
pub struct Turn {
    pub is_at_end: bool,
    /// When the first of its rows that the follower lacks was written.
    pub first_written: Option<Timestamp>,
}

impl Stream {
    pub fn open(
        core: &Core,
        own: ReplicaId,
        outflow: Outflow,
        open: impl FnOnce(Arc<Directory>, &Vclock) -> Result<Cursor, FileError>,
    ) -> Result<Self, Stop> {
        let cursor = open(core.directory()?.clone(), outflow.vclock())?;
        outflow.compare(&cursor.stamps_before_file()).map_err(Stop::Refusal)?;
        Ok(Self { cursor, outflow, own, shipped: core.shipped.clone(), dialect: None })
    }

    /// Whether reaching `end` takes no other file, and no more than `bytes`.
    pub fn is_within(&self, bytes: u64, end: &WalPosition) -> bool {
        self.cursor.distance_to(end).is_some_and(|distance| distance <= bytes)
    }

    pub fn has_reached(&self, end: &WalPosition) -> bool {
        self.outflow.vclock().covers(&end.vclock)
    }

    /// Appends one turn's frames.
    pub fn read(&mut self, end: &WalPosition, out: &mut Vec<u8>) -> Result<Turn, Stop> {
        let turn = self.take_turn(end, out);
        self.shipped.raise(self.outflow.sent().get(self.own));
        turn.map_err(Stop::Refusal)
    }

    fn take_turn(&mut self, end: &WalPosition, out: &mut Vec<u8>) -> Result<Turn> {
        let mut turn = Turn::default();
        for _ in 0..BLOCKS_PER_TURN {
            match self.cursor.step(end)? {
                Step::Start(position) => {
                    self.outflow.compare(&self.cursor.stamps_before_file())?;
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

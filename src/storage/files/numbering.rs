//! How a snapshot shows that it has each of its blocks once, and in order.
//!
//! A row's LSN is its number in the snapshot, from 0. Tarantool numbers every row. lycosa numbers the
//! first of each block, since numbers compress badly, and states in the header how many there are.

use std::collections::BTreeSet;

use super::meta::Meta;
use crate::proto::{Lsn, Rows, Version};

/// Earlier releases count in other ways.
const NUMBERS_SINCE: Version = Version::new(1, 10, 0);

/// The rows of one block.
#[derive(Debug, Clone, Copy)]
pub struct Span {
    first: u64,
    len: u64,
    is_numbered: bool,
}

impl Span {
    pub fn of(rows: &Rows) -> Self {
        Self {
            first: rows.iter().next().map_or(0, |row| row.header.lsn.0),
            len: rows.len() as u64,
            is_numbered: rows.iter().take(2).any(|row| row.header.lsn > Lsn(0)),
        }
    }
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Flaw {
    Missing,
    Repeated,
    OutOfOrder,
    WrongCount,
}

impl Flaw {
    pub fn problem(self) -> &'static str {
        match self {
            Self::Missing => "rows are missing before this block",
            Self::Repeated => "this block repeats an earlier one",
            Self::OutOfOrder => "this block is out of order",
            Self::WrongCount => "it does not end with the last row that its header counts",
        }
    }
}

pub struct Numbering {
    row_count: Option<u64>,
    is_checked: bool,
    /// The number that the next block should start with.
    next: u64,
    /// Those that blocks have started with.
    seen: BTreeSet<u64>,
}

impl Numbering {
    pub fn new(snapshot: &Meta) -> Self {
        let (row_count, is_checked) = (snapshot.row_count, snapshot.writer >= NUMBERS_SINCE);
        Self { row_count, is_checked, next: 0, seen: BTreeSet::new() }
    }

    /// Takes the next block. After a flaw it counts on from there, for a salvage.
    pub fn follow(&mut self, Span { first, len, is_numbered }: Span) -> Result<(), Flaw> {
        if !self.is_checked || !is_numbered && self.row_count.is_none() {
            self.next = self.next.saturating_add(len);
            return Ok(());
        }
        if !self.seen.insert(first) {
            return Err(Flaw::Repeated);
        }
        let due = std::mem::replace(&mut self.next, first.saturating_add(len));
        match first.cmp(&due) {
            std::cmp::Ordering::Equal => Ok(()),
            std::cmp::Ordering::Greater => Err(Flaw::Missing),
            std::cmp::Ordering::Less => Err(Flaw::OutOfOrder),
        }
    }

    /// At the end marker.
    pub fn finish(&self) -> Result<(), Flaw> {
        match self.row_count {
            Some(count) if count != self.next => Err(Flaw::WrongCount),
            _ => Ok(()),
        }
    }
}

//! The transactions that one connection has open.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use super::data::Data;
use crate::proto::{Code, Error, Result, StreamId};
use crate::storage::{Database, Transaction};

const MAX_OPEN: usize = 10_000;

/// They travel with the connection's batches, so they end when it does.
#[derive(Default)]
pub struct Streams {
    open: HashMap<StreamId, Stream>,
    /// A call is running on each of these, and has its transaction.
    lent: HashSet<StreamId>,
}

/// How often something has been taken away that an open transaction may have read.
#[derive(Debug, Default, Clone, Copy)]
pub struct Rollbacks {
    /// Failed writes and rejoins.
    pub of_data: u64,
    /// Synchronous transactions that were undone or given up on.
    pub of_queue: u64,
}

pub(super) struct Stream {
    /// An error says why the transaction was aborted. Every statement is told that until the client ends it.
    transaction: Result<Transaction>,
    deadline: Instant,
    /// The counts at its BEGIN.
    rollbacks: Rollbacks,
}

impl Stream {
    pub fn open(&mut self, data: &Data) -> Result<&mut Transaction> {
        self.abort_if_due(data.env.now(), data.rollbacks);
        self.transaction.as_mut().map_err(|error: &mut Error| error.clone())
    }

    pub fn end(mut self, data: &Data) -> Result<Transaction> {
        self.abort_if_due(data.env.now(), data.rollbacks);
        self.transaction
    }

    pub fn look<T>(&self, database: &Database, look: impl FnOnce(&Database) -> T) -> T {
        match &self.transaction {
            Ok(open) => open.look(database, look),
            Err(_) => look(database),
        }
    }

    fn abort_if_due(&mut self, now: Instant, rollbacks: Rollbacks) {
        if self.transaction.is_ok() && now >= self.deadline {
            self.transaction =
                Err(Code::TRANSACTION_TIMEOUT.error("Transaction has been aborted by timeout"));
        } else if self.transaction.is_ok() && rollbacks.of_data != self.rollbacks.of_data {
            self.transaction = Err(Code::WAL_IO
                .error("Transaction has been aborted by a failed write to disk, or by a rejoin"));
        } else if rollbacks.of_queue != self.rollbacks.of_queue
            && self.transaction.as_ref().is_ok_and(|open| open.has_seen_pending)
        {
            self.transaction = Err(Code::TRANSACTION_CONFLICT.error(
                "Transaction has been aborted by conflict: it has read a write that got no quorum",
            ));
        } else if let Ok(Err(abort)) = self.transaction.as_ref().map(Transaction::check_alive) {
            self.transaction = Err(abort);
        }
    }
}

impl Streams {
    pub(super) fn begin(
        &mut self,
        id: StreamId,
        transaction: Transaction,
        deadline: Instant,
        rollbacks: Rollbacks,
    ) -> Result<()> {
        if self.open.contains_key(&id) {
            return Err(Code::ACTIVE_TRANSACTION
                .error("Operation is not permitted when there is an active transaction "));
        }
        if self.open.len() >= MAX_OPEN {
            return Err(Code::MEMORY_ISSUE.error(format!(
                "This connection has {MAX_OPEN} transactions open, which is the limit"
            )));
        }
        self.open.insert(id, Stream { transaction: Ok(transaction), deadline, rollbacks });
        Ok(())
    }

    /// The transaction that a request on this stream belongs to, if any.
    pub(super) fn current(
        &mut self,
        id: Option<StreamId>,
        data: &Data,
    ) -> Result<Option<&mut Transaction>> {
        id.and_then(|id| self.open.get_mut(&id)).map(|stream| stream.open(data)).transpose()
    }

    pub(super) fn end(&mut self, id: StreamId, data: &Data) -> Result<Option<Transaction>> {
        self.open.remove(&id).map(|stream| stream.end(data)).transpose()
    }

    pub(super) fn lend(&mut self, id: StreamId) -> Option<Stream> {
        self.lent.insert(id);
        self.open.remove(&id)
    }

    pub(super) fn take_back(&mut self, id: StreamId, stream: Option<Stream>) {
        self.lent.remove(&id);
        self.open.extend(stream.map(|stream| (id, stream)));
    }

    #[inline]
    pub(super) fn has_lent(&self) -> bool {
        !self.lent.is_empty()
    }

    pub(super) fn is_lent(&self, id: StreamId) -> bool {
        self.lent.contains(&id)
    }

    pub(super) fn discard(&mut self, id: StreamId) {
        self.open.remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.open.is_empty()
    }

    /// Frees the old data that transactions past their timeout keep alive.
    pub fn expire(&mut self, now: Instant) {
        self.open.values_mut().for_each(|stream| stream.abort_if_due(now, stream.rollbacks));
    }
}

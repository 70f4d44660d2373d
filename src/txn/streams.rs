//! The transactions that one connection has open.

use std::collections::HashMap;
use std::time::Instant;

use super::data::Data;
use crate::proto::{Code, Error, Result, StreamId};
use crate::storage::Transaction;

const MAX_OPEN: usize = 10_000;

/// They travel with the connection's batches, so they end when it does.
#[derive(Default)]
pub struct Streams(HashMap<StreamId, Stream>);

/// How often something has been taken away that an open transaction may have read.
#[derive(Debug, Default, Clone, Copy)]
pub struct Rollbacks {
    /// Failed writes and rejoins.
    pub of_data: u64,
    /// Synchronous transactions that were undone or given up on.
    pub of_queue: u64,
}

struct Stream {
    /// An error says why the transaction was aborted. Every statement is told that until the client ends it.
    transaction: Result<Transaction>,
    deadline: Instant,
    /// The counts at its BEGIN.
    rollbacks: Rollbacks,
}

impl Stream {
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
        if self.0.contains_key(&id) {
            return Err(Code::ACTIVE_TRANSACTION
                .error("Operation is not permitted when there is an active transaction "));
        }
        if self.0.len() >= MAX_OPEN {
            return Err(Code::MEMORY_ISSUE.error(format!(
                "This connection has {MAX_OPEN} transactions open, which is the limit"
            )));
        }
        self.0.insert(id, Stream { transaction: Ok(transaction), deadline, rollbacks });
        Ok(())
    }

    /// The transaction that a request on this stream belongs to, if any.
    pub(super) fn current(
        &mut self,
        id: Option<StreamId>,
        data: &Data,
    ) -> Result<Option<&mut Transaction>> {
        let Some(stream) = id.and_then(|id| self.0.get_mut(&id)) else { return Ok(None) };
        stream.abort_if_due(data.env.now(), data.rollbacks);
        stream.transaction.as_mut().map(Some).map_err(|error: &mut Error| error.clone())
    }

    pub(super) fn end(&mut self, id: StreamId, data: &Data) -> Result<Option<Transaction>> {
        let Some(mut stream) = self.0.remove(&id) else { return Ok(None) };
        stream.abort_if_due(data.env.now(), data.rollbacks);
        stream.transaction.map(Some)
    }

    pub(super) fn discard(&mut self, id: StreamId) {
        self.0.remove(&id);
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Frees the old data that transactions past their timeout keep alive.
    pub fn expire(&mut self, now: Instant) {
        self.0.values_mut().for_each(|stream| stream.abort_if_due(now, stream.rollbacks));
    }
}

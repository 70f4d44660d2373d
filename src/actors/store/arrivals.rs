//! Taking a peer's rows.

use std::time::Instant;

use actix::{Context, Handler};

use super::commits::Waiter;
use super::{Apply, Data, Store};
use crate::proto::{Code, Error, Rows};
use crate::replication::links::Failure;
use crate::storage::{Arrival, OnConflict, Progress, Visibility};

impl Store {
    pub(super) fn apply_parked(&mut self) {
        if self.is_draining || self.data.is_none() {
            self.parked_rows.clear();
        }
        while let Some(data) = self
            .data
            .as_mut()
            .filter(|data| !data.database.limbo().is_undoing() && !data.holds_back_peers())
            && let Some(batch) = self.parked_rows.pop_front()
        {
            if let Some(rest) = data.with_peers_rows(|data| data.apply(batch)) {
                self.parked_rows.push_front(rest);
            }
        }
    }
}

impl Data {
    /// Gives the batch back if only a part of it could be taken.
    fn apply(&mut self, batch: Apply) -> Option<Apply> {
        let Apply { transactions, dialect, offered, sender, feed, .. } = &batch;
        if self.gate.is_rejoining {
            feed.fail(Failure::Link(Code::LOADING.error("this node is joining again")));
        }
        if feed.has_failed() {
            return None;
        }
        let skips = self.core.config.borrow().replication_skip_conflict;
        let on_conflict = OnConflict { skips, resolver: self.core.hooks.resolver.as_ref() };
        let term = self.database.limbo().ownership().term;
        let progress = self.database.replicate(
            transactions,
            Arrival {
                dialect: *dialect,
                on_conflict,
                offered: Some(offered),
                sender: Some(*sender),
            },
        );
        self.conflicts.note(self.database.take_conflicts());
        let is_handover = self.database.limbo().ownership().term != term;
        if is_handover {
            self.set_rejected_aside();
            // No acknowledgement may cover these rows and carry the old term.
            self.publish_raft_state(Instant::now());
        }
        let timestamp = transactions.last_header().and_then(|header| header.timestamp);
        let is_paused = progress == Ok(Progress::Paused);
        if let Some(error) = progress.err() {
            feed.fail(self.failure(error, transactions));
        }
        let feed = feed.clone();
        let (rest, _credit) =
            if is_paused { (Some(batch), None) } else { (None, Some(batch.credit)) };
        self.submit(Waiter::Applier { feed, timestamp, _credit });
        if is_handover {
            self.announce();
        }
        rest
    }

    fn failure(&self, error: Error, rows: &Rows) -> Failure {
        let (held, statements) = (self.database.vclock(Visibility::Latest), rows.statements());
        let refused = statements
            .iter()
            .find(|statement| statement.row.header.lsn > held.get(statement.row.header.origin));
        let term = refused.and_then(|statement| statement.decision()?.op.term());
        match error.code == Code::SPLIT_BRAIN && term > Some(self.database.limbo().ownership().term)
        {
            true => Failure::Promotion(error),
            false => Failure::Row(error),
        }
    }
}

impl Handler<Apply> for Store {
    type Result = ();

    fn handle(&mut self, batch: Apply, _: &mut Context<Self>) {
        self.parked_rows.push_back(batch);
        self.apply_parked();
    }
}

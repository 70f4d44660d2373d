//! Applying a peer's rows.

use std::collections::HashMap;

use super::Failure;
use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::scripts::{Cause, TriggersOf};
use super::{Arrivals, Effect, SubscriptionId, Token};
use crate::proto::{Code, Error, InstanceUuid, Rows, UserId};
use crate::storage::{Arrival, OnConflict, Progress, TriggerTerms, Visibility, Writer};

/// The last subscription to each peer that has failed. Its batches that were already on their way are dropped.
pub type FailedSubscriptions = HashMap<InstanceUuid, SubscriptionId>;

/// One batch of a subscription.
#[derive(Clone, Copy)]
pub struct Source {
    pub token: Token,
    peer: InstanceUuid,
    subscription: SubscriptionId,
}

impl Data {
    /// Gives the batch back if only a part of it could be applied.
    pub(super) fn apply(&mut self, token: Token, batch: Arrivals) -> Option<Arrivals> {
        let source = Source { token, peer: batch.sender.uuid, subscription: batch.subscription };
        self.build.rows = None;
        if self.gate.is_rejoining {
            self.fail_subscription(
                source,
                Failure::Link(Code::LOADING.error("this node is joining again")),
            );
        }
        if self.failed_subscriptions.get(&source.peer) == Some(&source.subscription) {
            self.effects.push(Effect::Release(token));
            self.release_build(token);
            return None;
        }
        let is_paused = self.with_peers_rows(|data| data.replicate(source, &batch));
        if !is_paused {
            self.release_build(token);
        }
        is_paused.then_some(batch)
    }

    /// Returns whether it has stopped early, at a row that needs a build, after many bytes, or at a decision that must be written first.
    fn replicate(&mut self, source: Source, batch: &Arrivals) -> bool {
        self.note_offer(batch);
        let Arrivals { transactions, dialect, offered, sender, .. } = batch;
        let skips = self.env.config().replication_skip_conflict;
        let on_conflict = OnConflict { skips, resolver: self.env.hooks().resolver.as_ref() };
        let arrival = Arrival {
            dialect: *dialect,
            on_conflict,
            offered: Some(offered),
            sender: Some(*sender),
        };
        let term = self.database.limbo().ownership().term;
        let triggers = self
            .scripts
            .triggers(Cause::Peer)
            .filter(TriggersOf::watches_any)
            .map(|it| (it, WriteRules::of(self)));
        let progress =
            self.database.suspendable(Some(source.token.into()), |database| match &triggers {
                None => database.replicate(transactions, arrival),
                Some((triggers, WriteRules { origin, quota, now })) => {
                    let writer = Writer { user: UserId::ADMIN, quota: *quota };
                    let terms = TriggerTerms { triggers, writer, origin, now: *now };
                    database.replicate_with(&terms, transactions, arrival)
                }
            });
        let progress = match progress {
            Err(error) if error.code == Code::SUSPENDED => {
                self.build.rows = Some(source.token);
                self.run_builds();
                Ok(Progress::Paused)
            }
            progress => progress,
        };
        self.note_crossings();
        let is_handover = self.database.limbo().ownership().term != term;
        if is_handover {
            self.set_rejected_aside();
            // No acknowledgement may cover these rows and carry the old term.
            self.publish_raft_state(self.env.now());
        }
        let is_paused = progress == Ok(Progress::Paused);
        if let Err(error) = progress {
            self.fail_subscription(source, self.failure(error, transactions));
        }
        let timestamp = transactions.last_header().and_then(|header| header.timestamp);
        self.submit(Waiter::Applier { source, timestamp, is_last: !is_paused });
        if is_handover {
            self.settle();
        }
        is_paused
    }

    pub(super) fn fail_subscription(&mut self, source: Source, failure: Failure) {
        self.failed_subscriptions.insert(source.peer, source.subscription);
        self.effects.push(Effect::Applied(source.token, Err(failure)));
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

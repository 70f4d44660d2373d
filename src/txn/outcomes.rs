//! From a batch's rows to its answer: the WAL, then the decision if it needs one.

use std::time::Instant;

use tracing::warn;

use super::Failure;
use super::commits::{Loss, Waiter};
use super::data::Data;
use super::held::Held;
use super::{Answer, Append, BatchId, Effect, host};
use crate::consensus::Wakeup;
use crate::planted::Bug;
use crate::proto::{Code, Error};
use crate::storage::Visibility;
use crate::storage::files::WalMode;
use crate::storage::files::{Notes, undone};

/// Whatever this node does with a transaction, a new leader that has its rows confirms it.
const UNKNOWN: &str =
    "the outcome is unknown, since a new leader may yet confirm it; read to find out";

pub(super) fn timed_out() -> Error {
    Code::SYNC_QUORUM_TIMEOUT
        .error(format!("Quorum collection for a synchronous transaction is timed out; {UNKNOWN}"))
}

fn rolled_back() -> Error {
    Code::SYNC_ROLLBACK
        .error(format!("A rollback for a synchronous transaction is received; {UNKNOWN}"))
}

impl Data {
    /// Sends the changes made since the last call to the WAL, and answers `waiter` once they and
    /// all before them are written, and confirmed if it needs that.
    pub(super) fn submit(&mut self, waiter: Waiter) {
        if let Some(settled) = self.append(waiter) {
            self.on_written(settled);
        }
    }

    /// Has the log keep the effects of the rows from now on.
    pub(super) fn start_recording(&mut self) {
        let config = self.env.config();
        if config.wal_mode != WalMode::None {
            self.database.record_effects_except(&config.wal_without_old_rows);
        }
    }

    /// Returns the batch if it has nothing to wait for in the WAL.
    pub(super) fn append(&mut self, waiter: Waiter) -> Option<BatchId> {
        self.database.cut();
        let (rows, mark) = (self.database.take_rows(), self.database.mark());
        let notes = Notes {
            conflicts: self.conflicts.take_lines(),
            undone: std::mem::take(&mut self.commits.undone),
        };
        // A view always passes through the WalWriter, so as to come out after the rotation that it asked for.
        let is_settled = rows.is_empty()
            && notes.is_empty()
            && self.commits.is_empty()
            && !matches!(waiter, Waiter::View(..));
        let (vclock, stamps) = (mark.vclock.clone(), mark.stamps.clone());
        let batch = self.commits.push(mark, rows.len(), waiter);
        if !is_settled {
            self.effects.push(Effect::Append(Append { batch, rows, vclock, stamps, notes }.into()));
        }
        is_settled.then_some(batch)
    }

    /// Saves the changes that a peer's PROMOTE or DEMOTE is about to undo.
    pub(super) fn set_rejected_aside(&mut self) {
        let (mut count, now) = (0, self.env.timestamp().into());
        let term = self.database.limbo().ownership().term;
        for change in self.database.to_undo() {
            count += 1;
            undone::put_line(&change, term, now, &mut self.commits.undone);
        }
        if count > 0 {
            let place = self.env.directory().map(|directory| directory.path().join(undone::NAME));
            let place = place.map_or("no file, since this node has none".into(), |path| {
                path.display().to_string()
            });
            warn!(%term, "the new leader lacks {count} unconfirmed changes; they are undone, and set aside in {place}");
        }
    }

    /// The batches up to this one are in the log. This shows readers what needs no further decision, and answers
    /// whoever waits for that. A CONFIRM among the batches releases earlier ones too.
    pub(super) fn on_written(&mut self, up_to: BatchId) {
        let mut waiters = Vec::new();
        let (mut in_doubt, now) = (Vec::new(), self.env.now());
        while let Some((mark, waiter)) = self.commits.pop_written(up_to, now) {
            let before = self.database.logged_limbo();
            if mark.limbo.casts_doubt_on(before) {
                in_doubt.push((before.decided, self.commits.take_undone(before.decided)));
            }
            self.database.commit(mark);
            if let Some(Waiter::Vote(vote)) = waiter {
                self.raft.consensus.logged(vote);
            }
            let decided = self.database.logged_limbo().decided;
            waiters
                .extend(std::iter::from_fn(|| self.commits.pop_confirmed(decided)).chain(waiter));
        }
        // Changes are undone only when no batch is on its way to the log, since that batch's mark would count them.
        let kept = self.commits.is_empty().then(|| self.database.apply_decision()).flatten();
        // The rows that created a storage's schema may be among what is undone.
        self.storage_role.is_declared &= kept.is_none();
        let undone = kept.map(|kept| self.commits.take_undone(kept));
        if self.gate.is_anonymous && !self.env.config().replication_anon {
            self.gate.is_anonymous = self.database.own_id(Visibility::Committed).is_none();
        }
        // Before the waiters hear: a writer expects to read its write, and a replica subscribes as
        // soon as it learns that it is registered.
        self.publish_data();
        self.settle();
        for waiter in waiters {
            self.succeed(waiter);
        }
        for (safe, waiters) in in_doubt.into_iter().filter(|(_, waiters)| !waiters.is_empty()) {
            self.fail(waiters, Loss { safe, first: None, others: rolled_back() });
        }
        if let Some(undone) = undone {
            let (safe, first) =
                (self.database.logged_limbo().decided, self.raft.owns_queue.then(timed_out));
            self.fail(undone, Loss { safe, first, others: rolled_back() });
        }
    }

    fn succeed(&mut self, waiter: Waiter) {
        let effect = match waiter {
            Waiter::Sessions(all) => {
                return self.effects.extend(all.into_iter().map(Held::release));
            }
            Waiter::Scripts(waiting) => return self.release_scripts(waiting, None),
            Waiter::Host(token, outcome) => Effect::Finished(
                token,
                outcome.map(|value| (value, host::position(&self.database))).into(),
            ),
            Waiter::Applier { source, timestamp, is_last } => {
                self.effects.push(Effect::Applied(source.token, Ok(timestamp)));
                return self.effects.extend(is_last.then_some(Effect::Release(source.token)));
            }
            Waiter::View(token, view) => Effect::Reply(token, Ok(Answer::View(view))),
            Waiter::Answer(token, answer) => Effect::Reply(token, Ok(*answer)),
            Waiter::Fork(token) => {
                let fork = self.database.fork(Visibility::Committed).into();
                Effect::Reply(token, Ok(Answer::Database(fork)))
            }
            Waiter::Done(token) | Waiter::Confirmed(token) => {
                Effect::Reply(token, Ok(Answer::Logged(self.env.position().into())))
            }
            Waiter::Settled(token) => Effect::Reply(token, Ok(Answer::Done)),
            Waiter::Vote(_) | Waiter::Nobody => return,
        };
        self.effects.push(effect);
    }

    /// `is_written` says that the waiter's rows are in the log, so what it did before `loss` stands.
    pub(super) fn refuse(&mut self, waiter: Waiter, loss: &mut Loss, is_written: bool) {
        let effect = match waiter {
            Waiter::Sessions(all) => {
                let failed =
                    all.into_iter().map(|it| it.fail(loss, is_written, &mut self.database));
                return self.effects.extend(failed);
            }
            Waiter::Scripts(waiting) => {
                return self.release_scripts(waiting, Some((loss, is_written)));
            }
            Waiter::Host(token, _) => Effect::Finished(token, Err(loss.next_error().into()).into()),
            Waiter::Applier { source, is_last, .. } => {
                self.fail_subscription(source, Failure::Row(loss.others.clone()));
                return self.effects.extend(is_last.then_some(Effect::Release(source.token)));
            }
            Waiter::View(token, _)
            | Waiter::Answer(token, _)
            | Waiter::Fork(token)
            | Waiter::Done(token)
            | Waiter::Confirmed(token) => Effect::Reply(token, Err(loss.others.clone())),
            Waiter::Settled(token) => Effect::Reply(token, Ok(Answer::Done)),
            Waiter::Vote(_) | Waiter::Nobody => return,
        };
        self.effects.push(effect);
    }

    /// Refuses waiters whose rows are written.
    fn fail(&mut self, waiters: impl IntoIterator<Item = Waiter>, mut loss: Loss) {
        self.rollbacks.of_queue += 1;
        for waiter in waiters {
            self.refuse(waiter, &mut loss, true);
        }
    }

    /// Answers those whom no decision has reached in time. Their transactions stay queued.
    pub(super) fn expire_waiters(&mut self, now: Instant, wakeup: &mut Wakeup) {
        // An owner's own ROLLBACK comes first, unless it cannot be written.
        let timeout = self.raft.rules.queue_timeout * if self.raft.owns_queue { 2 } else { 1 };
        let is_over = self.is_closed || self.gate.is_rejoining;
        // The decision that is being written tells each of them more.
        if self.database.limbo().is_undoing() && !is_over && !self.raft.is_log_stalled {
            return;
        }
        while let Some(waiter) = self.commits.pop_late(|since| {
            is_over || wakeup.has_come(self.raft.consensus.start_of_timeout(since) + timeout, now)
        }) {
            let safe = self.database.logged_limbo().decided;
            self.fail([waiter], Loss { safe, ..Loss::total(timed_out()) });
        }
    }

    pub(super) fn undo_unwritten(&mut self, error: Error) {
        if !Bug::KeepFailedWrite.is_planted() {
            self.database.roll_back();
        }
        self.rollbacks.of_data += 1;
        self.conflicts.forget_stops();
        self.effects.push(Effect::RolledBack);
        let mut loss = Loss::total(error);
        for waiter in Vec::from_iter(self.commits.take_unwritten()) {
            self.refuse(waiter, &mut loss, false);
        }
        let raft = &mut self.raft;
        raft.consensus.log_failed(&raft.rules, self.database.logged_vclock(), self.env.now());
        // A decision that was written before the failure is still to be carried out.
        self.submit(Waiter::Nobody);
    }
}

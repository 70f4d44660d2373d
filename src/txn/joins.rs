//! The Store's part in a checkpoint, in a peer's join, and in its own rejoin.

use super::commits::Waiter;
use super::data::Data;
use super::scripts::Cause;
use super::{Answer, Effect, Purpose, Replacement, Token};
use crate::proto::replication::Join;
use crate::proto::{Code, Result, UserId};
use crate::storage::schema::system;
use crate::storage::{Triggers, Visibility};

impl Data {
    pub(super) fn take_view(&mut self, token: Token, purpose: Purpose) {
        if purpose == Purpose::Snapshot {
            self.effects.push(Effect::Rotate);
        }
        if purpose == Purpose::Snapshot || !self.database.has_unconfirmed() {
            self.submit(Waiter::View(token, self.database.view().into()));
        } else {
            let view = self.database.committed_view().into();
            self.effects.push(Effect::Reply(token, Ok(Answer::View(view))));
        }
    }

    pub(super) fn register(&mut self, token: Token, join: &Join) {
        let origin = match self.database.limbo().is_undoing() {
            true => Err(Code::LOADING.error("The synchronous queue is changing; try again")),
            false => self.origin().map_err(Into::into),
        };
        let is_new = self.database.membership(Visibility::Committed).id_of(join.instance).is_none();
        let (rules, now) = (&self.raft.rules, self.env.timestamp());
        let triggers = self.scripts.triggers(Cause::Local);
        let is_watched = triggers.is_some_and(|it| it.watch(system::CLUSTER).is_any());
        let registered = match rules.quorum <= rules.members.len() {
            true if is_watched && origin.is_ok() => self.register_with_triggers(join),
            true => self.database.register(join, &origin, now),
            false => self.database.register_without_quorum(join, &origin, now),
        };
        if let Err(error) = registered {
            return self.effects.push(Effect::Reply(token, Err(error)));
        }
        if is_new {
            self.welcome(join.instance);
        }
        // Tarantool cannot write its first snapshot if the join ends in an undecided transaction.
        let needs_barrier = self.raft.owns_queue && !join.is_lycosa;
        if needs_barrier {
            self.commits.begin_write_barrier();
        }
        // An old member waits for the log alone, since it may be needed for the very quorum.
        self.submit(if is_new || needs_barrier {
            Waiter::Confirmed(token)
        } else {
            Waiter::Done(token)
        });
    }

    fn register_with_triggers(&mut self, join: &Join) -> Result<()> {
        let Some(dml) = self.database.registration(join, true)? else { return Ok(()) };
        self.transact(UserId::ADMIN, "a registration", |it| Ok(it.0.write(&dml).map(drop)?))
            .map_err(|error| error.into_wire())
    }

    pub(super) fn thaw(&mut self, replacement: Option<Replacement>) {
        if let Some(Replacement { database, is_forced }) = replacement {
            assert!(self.commits.is_empty(), "a suspended Store writes nothing");
            self.members_at_boot =
                database.membership(Visibility::Committed).others(self.env.instance());
            // A worker may still be building on the old data, and must find its turn when it returns.
            let builds = std::mem::take(&mut self.database.builds);
            self.database = *database;
            self.database.builds = builds;
            self.start_recording();
            self.env.resources().shipped.reset();
            self.rollbacks.of_data += 1;
            self.raft.restart(&self.database, self.env.now(), &mut self.effects);
            self.conflicts.forget_stops();
            self.publisher.restart(&mut self.database);
            self.gate.is_orphan |= is_forced;
            self.gate.retract(|_| is_forced);
        }
        (self.gate.is_rejoining, self.is_suspended) = (false, false);
    }
}

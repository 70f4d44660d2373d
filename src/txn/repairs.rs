//! The Store's part in a comparison and in a repair.

use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::{Answer, Effect, Token};
use crate::proto::comparison::{Repair, Repaired};
use crate::proto::{Code, Result, UserId};
use crate::storage::{Reach, Visibility, Writer};

impl Data {
    pub(super) fn copy(&mut self, token: Token) {
        let copy = Answer::Database(self.database.fork(Visibility::Latest).into());
        self.submit(Waiter::Answer(token, copy.into()));
    }

    pub(super) fn repair(&mut self, token: Token, repair: Repair) {
        match self.carry_out_repair(repair) {
            Ok(outcomes) => self.submit(Waiter::Answer(token, Answer::Repaired(outcomes).into())),
            Err(refusal) => self.effects.push(Effect::Reply(token, Err(refusal))),
        }
    }

    fn carry_out_repair(&mut self, repair: Repair) -> Result<Vec<Repaired>> {
        if self.is_suspended || self.gate.is_rejoining || self.database.limbo().is_undoing() {
            return Err(Code::LOADING.error("The node's data is changing as a whole; try again"));
        }
        let WriteRules { origin, quota, now } = WriteRules::of(self);
        match repair {
            Repair::Rows { differences, replicates, .. } => {
                let reach = match replicates {
                    true => origin.clone().map(|_| {
                        Reach::Replicated(Writer { user: UserId::ADMIN, quota }, &origin)
                    })?,
                    false => Reach::Local,
                };
                let outcomes = self.database.repair(&differences, reach, now);
                let incidents = self.database.take_incidents();
                // A stream has positions only for replicated rows.
                if !replicates && !incidents.is_empty() {
                    self.publisher.end_streams();
                }
                self.conflicts.note(incidents, now);
                Ok(outcomes)
            }
            Repair::Fixups(keys) => {
                let keys = keys.iter().map(|(space, key)| (*space, key.bytes()));
                self.database.write_fixups_of(keys, origin?, now).map(|()| Vec::new())
            }
            Repair::Skip(goal) => self.database.skip_rows(&goal.0, now).map(|()| Vec::new()),
        }
    }
}

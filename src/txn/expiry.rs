//! Deleting the rows that have expired, as ordinary transactions between those of the clients.
//!
//! Each space with an expiry field gets one pass after another, and the passes take turns with a batch each. Nothing of
//! them is stored, so whichever node is the master simply starts them.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant};

use tracing::warn;

use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::scripts::Cause;
use crate::proto::{Dml, Lsn, ReplicaId, SpaceId, UserId};
use crate::storage::schema::{Scope, SpaceDef};
use crate::storage::{ExpiryCursor, Space, Visibility};

/// After a pass, its space rests this many times as long as the steps have taken that deleted few rows or none.
const REST_FACTOR: u32 = 20;
const FRUITFUL_BATCH: usize = 256;
/// The log tells of rows that cannot be deleted at most this often.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Expiry {
    /// The spaces with an expiry field, each with the time of its next pass, unless one is under way.
    spaces: BTreeMap<SpaceId, Option<Instant>>,
    /// They are from this edition of the schema.
    edition: Option<u64>,
    passes: VecDeque<Pass>,
    /// The last batch has ended with this row, and has had to wait for a quorum.
    queued: Option<(ReplicaId, Lsn)>,
    warned_at: Option<Instant>,
}

struct Pass {
    space: SpaceId,
    cursor: Option<ExpiryCursor>,
    overhead: Duration,
}

impl Data {
    /// Starts the passes that are due.
    pub(super) fn review_expiry(&mut self) {
        let (now, edition) = (self.env.now(), Some(self.database.schema_edition()));
        let Expiry { spaces, passes, edition: seen, .. } = &mut self.expiry;
        if mem::replace(seen, edition) != edition {
            let known = mem::take(spaces);
            let defs = self.database.spaces().map(|space| &space.def);
            let ids = defs.filter(|def| def.expiry_field.is_some()).map(|def| def.id);
            spaces.extend(ids.map(|id| (id, *known.get(&id).unwrap_or(&Some(now)))));
            passes.retain(|pass| spaces.contains_key(&pass.space));
        }
        for (&space, next) in spaces {
            if next.take_if(|due| *due <= now).is_some() {
                passes.push_back(Pass { space, cursor: None, overhead: Duration::ZERO });
            }
        }
    }

    pub(super) fn has_rows_to_expire(&self) -> bool {
        let is_undecided = |(origin, lsn)| {
            self.database.has_unconfirmed()
                && self.database.vclock(Visibility::Committed).get(origin) < lsn
        };
        !self.expiry.passes.is_empty()
            && !self.expiry.queued.is_some_and(is_undecided)
            && !self.is_closed
            && !self.is_congested()
    }

    fn may_expire(&self, def: &SpaceDef, rules: &WriteRules) -> bool {
        let (database, Scope::Replicated) = (&self.database, def.scope) else { return true };
        // A replica that has been left writable by mistake must not be the first to write.
        let is_master = |own: &ReplicaId| {
            database.vclock(Visibility::Latest).get(*own) > Lsn(0)
                || database.membership(Visibility::Latest).members.len() == 1
        };
        // A batch that times out would take the clients' later writes with it.
        rules.origin.as_ref().is_ok_and(is_master)
            && (!database.waits_for_quorum(def) || self.raft.consensus.has_quorum(&self.raft.rules))
    }

    /// Takes one step of the next pass.
    pub(super) fn expire_rows(&mut self) {
        let Some(Pass { space: id, cursor, overhead }) = self.expiry.passes.pop_front() else {
            return;
        };
        let (rules, started) = (WriteRules::of(self), self.env.now());
        let space = self.database.space(id).ok().filter(|it| self.may_expire(&it.def, &rules));
        let has_milliseconds =
            cursor.is_none() && space.is_some_and(Space::seems_to_expire_in_milliseconds);
        let (batch, cursor) =
            space.map(|space| space.expired(rules.now.into(), cursor)).unwrap_or_default();
        let has_deleted = !batch.is_empty() && self.delete_expired(id, &batch, &rules);
        if has_milliseconds {
            self.warn_of_expiry(id, "a row will not expire: its time seems to be in milliseconds; write seconds or a datetime");
        }
        let now = self.env.now();
        let is_fruitful = has_deleted && (batch.len() >= FRUITFUL_BATCH || cursor.is_none());
        let overhead = overhead + if is_fruitful { Duration::ZERO } else { now - started };
        match cursor {
            Some(_) => self.expiry.passes.push_back(Pass { space: id, cursor, overhead }),
            None => _ = self.expiry.spaces.insert(id, Some(now + overhead * REST_FACTOR)),
        }
    }

    /// Returns whether any row has gone. One that a foreign key, a trigger or its bucket's move keeps stays for the next pass.
    fn delete_expired(&mut self, id: SpaceId, batch: &[Dml], rules: &WriteRules) -> bool {
        let mut refusal = None;
        let deleted = self.transact_under(rules, (UserId::ADMIN, Cause::Local), "expiry", |it| {
            let outcomes = batch.iter().map(|dml| it.0.write(dml));
            let rows =
                outcomes.filter_map(|row| row.map_err(|error| refusal = Some(error)).ok()?);
            Ok(rows.count() > 0)
        });
        let own = rules.origin.clone().ok().filter(|_| self.database.has_unconfirmed());
        self.expiry.queued = own.map(|id| (id, self.database.vclock(Visibility::Latest).get(id)));
        self.submit(Waiter::Nobody);
        if let Some(refusal) = deleted.clone().err().or(refusal.map(Into::into)) {
            self.warn_of_expiry(id, &format!("an expired row stays for now: {refusal}"));
        }
        deleted.unwrap_or(false)
    }

    fn warn_of_expiry(&mut self, id: SpaceId, problem: &str) {
        let now = self.env.now();
        if self.expiry.warned_at.is_none_or(|last| now >= last + WARNING_INTERVAL)
            && let Ok(space) = self.database.space(id)
        {
            self.expiry.warned_at = Some(now);
            warn!(space = space.def.name, "{problem}");
        }
    }
}

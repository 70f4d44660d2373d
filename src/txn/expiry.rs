//! Deleting the rows that have expired, as ordinary transactions between those of the clients.
//!
//! Each space with an expiry field gets one pass after another, and the passes take turns with a batch each. Nothing of
//! them is stored, so whichever node can write simply starts them.

use std::collections::{BTreeMap, VecDeque};
use std::mem;
use std::time::{Duration, Instant, SystemTime};

use tracing::{info, warn};

use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::scripts::Cause;
use crate::proto::{Dml, Lsn, MemberSet, ReplicaId, Report, SpaceId, UserId, Vclock};
use crate::storage::schema::Scope;
use crate::storage::{ExpiryCursor, Tuple, Visibility};

/// After a pass, its space rests this many times as long as it has spent on searching, and on rows that stay.
const REST_FACTOR: u32 = 20;
/// The log tells of rows that cannot be deleted at most this often, and of a master that has been silent for this long.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Expiry {
    /// The spaces with an expiry field, each with the time of its next pass, unless one is under way.
    spaces: BTreeMap<SpaceId, Option<Instant>>,
    /// They are from this edition of the schema.
    edition: Option<u64>,
    passes: VecDeque<Pass>,
    horizon: Horizon,
    /// Rows of replicated spaces expire up to this time.
    shared_time: Option<SystemTime>,
    /// The horizon has stood still for too long because of this master.
    pub awaited_master: Option<ReplicaId>,
    warned_at: Option<Instant>,
}

struct Pass {
    space: SpaceId,
    cursor: Option<ExpiryCursor>,
    overhead: Duration,
}

/// The time up to which this node has every write of the other masters. One of them may have given a row more time
/// since, and a DELETE would override that.
#[derive(Default)]
struct Horizon {
    /// All that each master had written by this time is here.
    reached: Vec<(ReplicaId, SystemTime)>,
    /// The same will hold for this time once that master's rows have come up to this LSN.
    awaited: Vec<(ReplicaId, SystemTime, Lsn)>,
}

impl Horizon {
    /// Under load a master's newest report is always ahead of its rows, so an older one is kept until those have come.
    fn advance<'a>(&mut self, reports: impl Iterator<Item = &'a Report>, held: &Vclock) {
        self.take_reached(held);
        for Report { member, time, vclock, .. } in reports {
            if !self.awaited.iter().any(|(id, ..)| id == member) {
                self.awaited.push((*member, (*time).into(), vclock.get(*member)));
            }
        }
        self.take_reached(held);
    }

    fn take_reached(&mut self, held: &Vclock) {
        for (member, time, _) in self.awaited.extract_if(.., |(id, _, lsn)| *lsn <= held.get(*id)) {
            self.reached.retain(|(id, _)| *id != member);
            self.reached.push((member, time));
        }
    }

    /// Gives the one of `masters` that is furthest behind, and its time.
    fn earliest(&self, masters: MemberSet) -> Option<(SystemTime, ReplicaId)> {
        let time_of = |master| self.reached.iter().find(|(id, _)| *id == master).map(|it| it.1);
        masters.iter().map(|id| (time_of(id).unwrap_or(SystemTime::UNIX_EPOCH), id)).min()
    }
}

impl Data {
    /// Starts the passes that are due.
    pub(super) fn review_expiry(&mut self) {
        let (now, edition) = (self.env.now(), Some(self.database.schema_edition()));
        if mem::replace(&mut self.expiry.edition, edition) != edition {
            let known = mem::take(&mut self.expiry.spaces);
            let defs = self.database.spaces().map(|space| &space.def);
            let ids = defs.filter(|def| def.expiry_field.is_some()).map(|def| def.id);
            self.expiry.spaces.extend(ids.map(|id| (id, *known.get(&id).unwrap_or(&Some(now)))));
            self.expiry.passes.retain(|pass| self.expiry.spaces.contains_key(&pass.space));
        }
        if self.expiry.spaces.is_empty() {
            return self.expiry.awaited_master = None;
        }
        self.expiry.shared_time = self.shared_time();
        for (&space, next) in &mut self.expiry.spaces {
            if next.take_if(|due| *due <= now).is_some() {
                self.expiry.passes.push_back(Pass {
                    space,
                    cursor: None,
                    overhead: Duration::ZERO,
                });
            }
        }
    }

    /// Gives the time up to which this node is to expire replicated rows, if it is.
    fn shared_time(&mut self) -> Option<SystemTime> {
        let (now, database) = (SystemTime::from(self.env.timestamp()), &self.database);
        let (masters, held) = (database.masters(), database.vclock(Visibility::Latest));
        let others = masters.without(database.own_id(Visibility::Latest));
        let awaited = self.expiry.awaited_master.take();
        let own = self.origin().ok()?;
        if others.is_empty() || database.limbo().ownership().owner.is_some() {
            return Some(now);
        }
        self.expiry.horizon.advance(database.versions().reports(), held);
        let (time, master) = self.expiry.horizon.earliest(others)?;
        if now.duration_since(time).is_ok_and(|age| age > WARNING_INTERVAL) {
            self.expiry.awaited_master = Some(master);
        }
        match (awaited, self.expiry.awaited_master) {
            (None, Some(master)) => warn!(
                %master,
                "rows do not expire while that master's writes may be missing, since it may have given them more time; \
                 restore its link, or run 'lycosa remove-member' if it is gone for good"
            ),
            (Some(_), None) => info!("rows expire again"),
            _ => {}
        }
        // If two deleted a row, the later one would also undo what has been written under its key in between.
        let deleter = masters.iter().find(|id| held.get(*id) > Lsn(0)).unwrap_or(own);
        (deleter == own).then_some(time.min(now))
    }

    pub(super) fn has_rows_to_expire(&self) -> bool {
        !self.expiry.passes.is_empty() && !self.is_closed && !self.is_congested()
    }

    /// Takes one step of the next pass.
    pub(super) fn expire_rows(&mut self) {
        let Some(Pass { space: id, cursor, overhead }) = self.expiry.passes.pop_front() else {
            return;
        };
        let (rules, started) = (WriteRules::of(self), self.env.now());
        let found = self.database.space(id).ok().and_then(|space| {
            let time = match space.def.scope {
                Scope::Replicated => self.expiry.shared_time.filter(|_| rules.origin.is_ok())?,
                Scope::Local | Scope::Temporary => rules.now.into(),
            };
            Some(space.expired(time, cursor))
        });
        let ((rows, cursor), searched) = (found.unwrap_or_default(), self.env.now());
        let has_deleted = !rows.is_empty() && self.delete_expired(id, &rows, &rules) > 0;
        let now = self.env.now();
        let overhead = overhead + (if has_deleted { searched } else { now } - started);
        match cursor {
            Some(_) => self.expiry.passes.push_back(Pass { space: id, cursor, overhead }),
            None => _ = self.expiry.spaces.insert(id, Some(now + overhead * REST_FACTOR)),
        }
    }

    /// Returns how many of `rows` have gone. One that a foreign key, a trigger or its bucket's move keeps stays for the next pass.
    fn delete_expired(&mut self, id: SpaceId, rows: &[Tuple], rules: &WriteRules) -> usize {
        let mut refusal = None;
        let deleted = self.transact_under(rules, (UserId::ADMIN, Cause::Local), "expiry", |it| {
            let mut deleted = 0;
            for row in rows {
                // A trigger may have changed this row when an earlier one went.
                let space = it.0.data().space(id)?;
                let key =
                    space.key_of(row).filter(|key| space.get(key).is_some_and(|it| it.is(row)));
                match key.map(|key| it.0.write(&Dml::delete(id, key.into())).map(|it| it.is_some()))
                {
                    Some(Ok(is_gone)) => deleted += usize::from(is_gone),
                    Some(Err(error)) => refusal = Some(error.to_string()),
                    None => {}
                }
            }
            Ok(deleted)
        });
        self.submit(Waiter::Nobody);
        let now = self.env.now();
        if let Some(refusal) = deleted.as_ref().err().map(ToString::to_string).or(refusal)
            && self.expiry.warned_at.is_none_or(|last| now >= last + WARNING_INTERVAL)
            && let Ok(space) = self.database.space(id)
        {
            self.expiry.warned_at = Some(now);
            warn!(space = space.def.name, "an expired row stays for now: {refusal}");
        }
        deleted.unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::HybridTime;

    #[test]
    fn the_horizon_follows_a_busy_master_one_report_behind_and_stops_with_its_rows() {
        let (mut horizon, member) = (Horizon::default(), ReplicaId::new(2).unwrap());
        let at = |lsn: u64| format!("{{2: {lsn}}}").parse::<Vclock>().unwrap();
        let mut seconds_after = |second: u64, written, held| {
            let time = HybridTime(second * 1_000_000_000);
            let report = Report { member, time, vclock: at(written), ..Report::default() };
            horizon.advance([report].iter(), &at(held));
            let (time, _) = horizon.earliest([member].into_iter().collect()).unwrap();
            time.duration_since(SystemTime::UNIX_EPOCH).unwrap().as_secs()
        };
        assert_eq!(seconds_after(1, 10, 9), 0);
        assert_eq!(seconds_after(2, 20, 19), 1);
        assert_eq!(seconds_after(3, 30, 19), 1);
        assert_eq!(seconds_after(4, 30, 30), 4);
    }
}

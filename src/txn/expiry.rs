//! Deleting the rows that have expired, as ordinary transactions between those of the clients.
//!
//! A pass goes through the spaces that have an expiry field, one batch at a time. Nothing of it is stored, so whichever
//! node can write simply starts one.

use std::collections::VecDeque;
use std::time::{Duration, Instant, SystemTime};

use tracing::{info, warn};

use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::scripts::Cause;
use crate::proto::{Dml, Lsn, MemberSet, ReplicaId, Report, SpaceId, UserId, Vclock};
use crate::storage::schema::Scope;
use crate::storage::{ExpiryCursor, Tuple, Visibility};

/// After a pass, the node rests this many times as long as it has spent on the rows that stay.
const REST_FACTOR: u32 = 20;
/// The log tells of rows that cannot be deleted at most this often, and of a master that has been silent for this long.
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Expiry {
    /// The spaces with an expiry field, and the edition of the schema that they are from.
    spaces: (Vec<SpaceId>, Option<u64>),
    /// The pass has yet to finish these.
    remaining: VecDeque<SpaceId>,
    cursor: Option<ExpiryCursor>,
    wasted: Duration,
    rest_until: Option<Instant>,
    horizon: Horizon,
    /// Rows of replicated spaces expire up to this time in this pass.
    shared_time: Option<SystemTime>,
    /// The horizon has stood still for too long because of this master.
    pub awaited_master: Option<ReplicaId>,
    warned_at: Option<Instant>,
}

/// The time up to which this node has every write of the other masters. One of them may have given a row more time
/// since, and a DELETE would override that.
#[derive(Default)]
struct Horizon {
    /// Each other master had made only the rows up to this LSN by this time. The first are here, and the second awaited.
    reached: Vec<(ReplicaId, SystemTime)>,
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
    /// Starts a pass, unless one is under way or the last has been costly.
    pub(super) fn review_expiry(&mut self) {
        let edition = Some(self.database.schema_edition());
        if self.expiry.spaces.1 != edition {
            let expiring = self.database.spaces().filter(|space| space.def.expiry_field.is_some());
            self.expiry.spaces = (expiring.map(|space| space.def.id).collect(), edition);
        }
        if self.expiry.spaces.0.is_empty() {
            return self.expiry.awaited_master = None;
        }
        self.expiry.shared_time = self.shared_time();
        let Expiry { remaining, spaces, rest_until, .. } = &mut self.expiry;
        if remaining.is_empty() && rest_until.is_none_or(|end| end <= self.env.now()) {
            remaining.extend(&spaces.0);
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
        !self.expiry.remaining.is_empty() && !self.is_closed && !self.is_congested()
    }

    /// Takes one step of the pass.
    pub(super) fn expire_rows(&mut self) {
        let (Some(&id), started) = (self.expiry.remaining.front(), self.env.now()) else { return };
        let (rules, cursor) = (WriteRules::of(self), self.expiry.cursor.take());
        let found = self.database.space(id).ok().and_then(|space| {
            let time = match space.def.scope {
                Scope::Replicated => self.expiry.shared_time.filter(|_| rules.origin.is_ok())?,
                Scope::Local | Scope::Temporary => rules.now.into(),
            };
            Some(space.expired(time, cursor))
        });
        let (rows, cursor) = found.unwrap_or_default();
        if rows.is_empty() || self.delete_expired(id, &rows, &rules) == 0 {
            self.expiry.wasted += self.env.now() - started;
        }
        let expiry = &mut self.expiry;
        expiry.cursor = cursor;
        if expiry.cursor.is_none() {
            expiry.remaining.pop_front();
        }
        if expiry.remaining.is_empty() {
            expiry.rest_until = Some(started + std::mem::take(&mut expiry.wasted) * REST_FACTOR);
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

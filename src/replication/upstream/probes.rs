//! A follower's part in comparing rows with its master. A lycosa master does most of that itself.
//! Tarantool gives no help, so it is asked again for the last row that both hold.

use crate::proto::replication::Ballot;
use crate::proto::{ForkPoint, Lsn, ReplicaId, RowRef, Stamp, Stamps, Vclock};

/// Compares with a lycosa master. One whose xlogs this node is behind gets to none of this node's last rows, so
/// only their times can tell. This node would otherwise rejoin, and give up what may be the only copy.
pub fn compare_last_rows(
    ours: &Stamps,
    theirs: &Stamps,
    is_behind_xlogs: bool,
) -> Result<(), ForkPoint> {
    ours.check_all(theirs)?;
    if is_behind_xlogs { ours.check_order(theirs) } else { Ok(()) }
}

/// What this node holds as it subscribes.
pub struct Held<'a> {
    pub vclock: &'a Vclock,
    pub stamps: &'a Stamps,
    /// Rows up to here may differ.
    pub accepted: &'a Vclock,
}

/// This says whose rows to compare.
#[derive(Debug, Default, Clone)]
pub struct Scope {
    pub own: Option<ReplicaId>,
    pub master: Option<ReplicaId>,
    /// The master stood here before it may have taken rows from this node. It takes them unchecked, so later rows prove
    /// nothing of those before.
    pub earlier: Vclock,
    /// The last rows of the other members too, even where the master is not behind. That of an idle one
    /// may cost it a long search.
    pub has_others: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Sifted {
    Fresh,
    /// It is held already, and is dropped.
    Repeat,
    /// This is like `Repeat`, and it is to be compared.
    Probe(Stamp),
    /// This is like `Probe`, but one of a run of which any will do.
    Sample(Stamp),
}

#[derive(Debug, Default)]
pub struct Probes {
    held: Vclock,
    /// The rows that were asked for again, and have not come yet.
    awaited: Vec<(ReplicaId, Lsn)>,
    /// The master's id, if it has lost rows of its own. Those that it sends next may be others.
    forgetful: Option<ReplicaId>,
}

impl Probes {
    /// Also returns the position from which to subscribe.
    pub fn plan(held: &Held, ballot: &Ballot, scope: Scope) -> (Self, Vclock) {
        let (mut from, mut awaited) = (held.vclock.clone(), Vec::new());
        for origin in ReplicaId::members() {
            let is_author = [scope.own, scope.master].contains(&Some(origin));
            let (ours, earlier) = (held.vclock.get(origin), scope.earlier.get(origin));
            let common = ours.min(ballot.vclock.get(origin));
            let is_wanted = |lsn: &Lsn| {
                let is_askable =
                    *lsn > ballot.oldest_vclock.get(origin).max(held.accepted.get(origin));
                is_askable
                    && (*lsn < ours
                        || held.stamps.at(origin, *lsn).is_some()
                            && (is_author || scope.has_others))
            };
            for lsn in
                [common].into_iter().chain((earlier < common).then_some(earlier)).filter(is_wanted)
            {
                from.set(origin, Lsn(lsn.0 - 1));
                awaited.push((origin, lsn));
            }
        }
        let forgetful = scope.master.filter(|id| {
            ballot.vclock.get(*id) < held.vclock.get(*id)
                && held.accepted.get(*id) < held.vclock.get(*id)
        });
        if let Some(id) = forgetful {
            from.set(id, from.get(id).min(ballot.vclock.get(id)));
        }
        (Self { held: held.vclock.clone(), awaited, forgetful }, from)
    }

    #[inline]
    pub fn sift(&mut self, row: RowRef) -> Sifted {
        let (origin, lsn) = (row.header.origin, row.header.lsn);
        if lsn > self.held.get(origin) || lsn == Lsn(0) {
            return Sifted::Fresh;
        }
        let was_awaited = self.awaited.extract_if(.., |row| *row == (origin, lsn)).count() > 0;
        match self.forgetful == Some(origin) {
            _ if was_awaited => Sifted::Probe(Stamp::of(row)),
            true if lsn == self.held.get(origin) => Sifted::Probe(Stamp::of(row)),
            true => Sifted::Sample(Stamp::of(row)),
            false => Sifted::Repeat,
        }
    }

    pub fn is_awaiting(&self) -> bool {
        !self.awaited.is_empty()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::proto::{Header, Kind};

    fn row(origin: u64, lsn: u64) -> RowRef<'static> {
        let origin = ReplicaId::new(origin).unwrap();
        let header = Header { origin, lsn: Lsn(lsn), ..Header::of(Kind::NOP) };
        RowRef { header: Box::leak(header.into()), body: &[] }
    }

    /// Plans for member 1, which is at LSN 5 of each of three members and follows member 2.
    fn plan(theirs: &str, oldest: &str, scope: Scope) -> (Probes, String) {
        let stamps = (1..=3).map(|origin| Stamp::of(row(origin, 5))).collect();
        let (vclock, accepted) = ("{1: 5, 2: 5, 3: 5}".parse().unwrap(), Vclock::default());
        let (own, master) = (ReplicaId::new(1), ReplicaId::new(2));
        let ballot = Ballot {
            vclock: theirs.parse().unwrap(),
            oldest_vclock: oldest.parse().unwrap(),
            ..Ballot::default()
        };
        let held = Held { vclock: &vclock, stamps: &stamps, accepted: &accepted };
        let (probes, from) = Probes::plan(&held, &ballot, Scope { own, master, ..scope });
        (probes, from.to_string())
    }

    #[test]
    fn the_last_common_row_is_asked_for_again_if_the_master_still_has_it() {
        let (all, from) = (|| Scope { has_others: true, ..Scope::default() }, |(_, from)| from);
        assert_eq!(from(plan("{1: 3, 2: 9, 3: 5}", "{}", all())), "{1: 2, 2: 4, 3: 4}");
        assert_eq!(from(plan("{1: 3, 2: 9, 3: 5}", "{}", Scope::default())), "{1: 2, 2: 4, 3: 5}");
        assert_eq!(from(plan("{1: 3, 2: 9, 3: 4}", "{1: 3, 2: 5}", all())), "{1: 5, 2: 5, 3: 3}");
        let early = Scope { earlier: "{1: 2, 2: 3, 3: 1}".parse().unwrap(), ..Scope::default() };
        assert_eq!(from(plan("{1: 5, 2: 5, 3: 5}", "{}", early)), "{1: 1, 2: 2}");
    }

    #[test]
    fn what_a_master_writes_after_losing_rows_is_compared_too() {
        let (mut probes, from) = plan("{2: 2}", "{2: 2}", Scope::default());
        assert_eq!((&*from, probes.is_awaiting()), ("{1: 5, 2: 2, 3: 5}", false));
        assert!(matches!(probes.sift(row(2, 3)), Sifted::Sample(_)));
        assert!(matches!(probes.sift(row(2, 5)), Sifted::Probe(_)));
        assert_eq!(
            [row(2, 6), row(1, 5)].map(|row| probes.sift(row)),
            [Sifted::Fresh, Sifted::Repeat]
        );
    }
}

//! A router's map of the buckets, and its choice among the members of a replica set.

use std::collections::{BTreeMap, BTreeSet};

use itertools::Itertools;

use crate::proto::vshard::{Bucket, BucketId, Fault, Mode, SetId};

#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub enum Route {
    #[default]
    Unknown,
    At(SetId),
    /// Writable in all of these. The latest generation is first.
    Doubled(Vec<SetId>),
}

impl Route {
    /// Decides by the rows that the sets have given, and by those of a second asking if the first has two writable
    /// ones. A bucket that has merely moved in between has another generation or status by then.
    pub fn of(first: &[(SetId, Bucket)], second: &[(SetId, Bucket)]) -> Self {
        let steady =
            first.iter().filter(|seen| seen.1.status.is_writable() && second.contains(seen));
        let steady = steady.sorted_by_key(|(_, row)| std::cmp::Reverse(row.generation));
        let owners: Vec<_> = steady.map(|(set, _)| set.clone()).collect();
        let readable = first.iter().chain(second).filter(|(_, row)| row.status.is_readable());
        match readable.max_by_key(|(_, row)| (row.generation, row.status.is_writable())) {
            _ if owners.len() > 1 => Self::Doubled(owners),
            Some((set, _)) => Self::At(set.clone()),
            None => Self::Unknown,
        }
    }

    pub fn target(&self, bucket: BucketId, mode: Mode) -> Result<Option<&SetId>, Fault> {
        match self {
            Self::Unknown => Ok(None),
            Self::At(set) => Ok(Some(set)),
            Self::Doubled(sets) if mode == Mode::Read => Ok(sets.first()),
            Self::Doubled(sets) => Err(doubled(bucket, sets)),
        }
    }
}

pub fn doubled(bucket: BucketId, sets: &[SetId]) -> Fault {
    let sets = sets.iter().join(" and ");
    Fault::corrupted(
        bucket,
        format_args!(
            "it is active on {sets}, so writes to it are refused; no copy is later than the first, so CALL \
             vshard.storage.bucket_force_drop on the master of the other"
        ),
    )
}

pub struct Routes(Vec<Route>);

impl Routes {
    pub fn new(bucket_count: u32) -> Self {
        Self(vec![Route::Unknown; bucket_count as usize])
    }

    pub fn iter(&self) -> impl Iterator<Item = (BucketId, &Route)> {
        (1..).map(BucketId).zip(&self.0)
    }

    /// Returns `None` if it is out of range.
    pub fn get(&self, bucket: BucketId) -> Option<&Route> {
        self.0.get(bucket.0.checked_sub(1)? as usize)
    }

    fn get_mut(&mut self, bucket: BucketId) -> Option<&mut Route> {
        self.0.get_mut(bucket.0.checked_sub(1)? as usize)
    }

    /// Goes by one storage's word, which cannot clear a bucket of being doubled.
    pub fn redirect(&mut self, bucket: BucketId, to: Option<SetId>) {
        if let Some(route) =
            self.get_mut(bucket).filter(|route| !matches!(route, Route::Doubled(_)))
        {
            *route = to.map_or(Route::Unknown, Route::At);
        }
    }

    /// Goes by the word of the sets that have answered. Returns whether it is news that the bucket is doubled.
    pub fn settle(
        &mut self,
        bucket: BucketId,
        found: Route,
        has_answered: impl Fn(&SetId) -> bool,
    ) -> bool {
        match self.get_mut(bucket) {
            Some(Route::Doubled(sets)) if !sets.iter().all(has_answered) => false,
            Some(route) => {
                !matches!(std::mem::replace(route, found), Route::Doubled(_))
                    && matches!(route, Route::Doubled(_))
            }
            None => false,
        }
    }

    /// Takes the writable buckets of the sets that have answered. Returns those that need a closer look.
    pub fn discover(&mut self, claims: &BTreeMap<SetId, BTreeSet<BucketId>>) -> Vec<BucketId> {
        let mut claimants = vec![(None, 0); self.0.len()];
        for (set, bucket) in
            claims.iter().flat_map(|(set, buckets)| buckets.iter().map(move |bucket| (set, bucket)))
        {
            if let Some(entry) =
                bucket.0.checked_sub(1).and_then(|at| claimants.get_mut(at as usize))
            {
                *entry = (Some(set), entry.1 + 1);
            }
        }
        let mut suspects = Vec::new();
        for ((id, route), claim) in (1..).zip(&mut self.0).zip(claimants) {
            match (&*route, claim) {
                (Route::Doubled(_), _) => suspects.push(BucketId(id)),
                (_, (Some(set), 1)) => *route = Route::At(set.clone()),
                (Route::At(set), (None, _)) if !claims.contains_key(set) => {}
                (_, (claimant, _)) => {
                    *route = Route::Unknown;
                    suspects.extend(claimant.map(|_| BucketId(id)));
                }
            }
        }
        suspects
    }

    /// Forgets the sets that a new configuration lacks.
    pub fn retain(&mut self, is_known: impl Fn(&SetId) -> bool) {
        for route in &mut self.0 {
            match route {
                Route::At(set) if !is_known(set) => *route = Route::Unknown,
                Route::Doubled(sets) if !sets.iter().all(&is_known) => *route = Route::Unknown,
                _ => {}
            }
        }
    }
}

#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub enum Favourite {
    #[default]
    Nearest,
    Replica,
    Master,
}

/// This says where a read would rather go.
#[derive(Debug, Default, Clone, Copy)]
pub struct Preference {
    pub favourite: Favourite,
    /// The number of the call, if calls are to take turns among the members.
    pub turn: Option<usize>,
}

/// What a router has lately learnt of a member.
#[derive(Debug, Default, Clone, Copy)]
pub struct MemberHealth {
    /// Checks in a row that have had no answer.
    pub failures: usize,
    /// It has refused or dawdled since its last good check.
    pub is_shunned: bool,
    pub is_lagging: bool,
}

impl MemberHealth {
    pub fn is_up(self, max_failures: usize) -> bool {
        !self.is_shunned && self.failures < max_failures
    }
}

pub struct Candidate<T> {
    pub member: T,
    pub is_up: bool,
    pub is_lagging: bool,
    pub is_master: bool,
    pub distance: f64,
}

/// The order in which a read tries the members. It leaves out none, since what is known may be stale.
pub fn rank<T>(
    mut candidates: Vec<Candidate<T>>,
    Preference { favourite, turn }: Preference,
) -> Vec<T> {
    let is_second_best = |it: &Candidate<T>| {
        favourite == if it.is_master { Favourite::Replica } else { Favourite::Master }
    };
    let class = |it: &Candidate<T>| (!it.is_up, it.is_lagging, is_second_best(it));
    candidates.sort_by(|a, b| {
        class(a)
            .cmp(&class(b))
            .then(a.distance.total_cmp(&b.distance))
            .then(b.is_master.cmp(&a.is_master))
    });
    if let (Some(turn), Some(best)) = (turn, candidates.first().map(class)) {
        let equals = candidates.partition_point(|candidate| class(candidate) == best);
        candidates[..equals].rotate_left(turn % equals);
    }
    candidates.into_iter().map(|candidate| candidate.member).collect()
}

#[cfg(test)]
mod tests {
    use Favourite::{Nearest, Replica};

    use super::*;
    use crate::proto::vshard::{Generation, Status};

    const ONE: BucketId = BucketId(1);

    fn seen(set: &str, status: Status, generation: u32) -> (SetId, Bucket) {
        (set.into(), Bucket { id: ONE, status, peer: None, generation: Generation(generation) })
    }

    #[test]
    fn a_bucket_that_moves_between_two_answers_is_not_taken_for_doubled() {
        let first = [seen("a", Status::Active, 0), seen("b", Status::Active, 1)];
        assert_eq!(
            Route::of(&first, &[seen("a", Status::Sent, 1), first[1].clone()]),
            Route::At("b".into())
        );
        assert_eq!(Route::of(&first, &first), Route::Doubled(vec!["b".into(), "a".into()]));
    }

    #[test]
    fn a_bucket_stays_doubled_until_both_sets_have_answered_otherwise() {
        let (mut routes, both) = (Routes::new(2), Route::Doubled(vec!["b".into(), "a".into()]));
        let claims =
            [("a".into(), [ONE, BucketId(2), BucketId(9)].into()), ("b".into(), [ONE].into())];
        assert_eq!(routes.discover(&claims.into()), [ONE]);
        assert_eq!(routes.0, [Route::Unknown, Route::At("a".into())]);
        assert!(
            routes.settle(ONE, both.clone(), |_| true)
                && !routes.settle(ONE, both.clone(), |_| true)
        );
        routes.redirect(ONE, Some("b".into()));
        routes.settle(ONE, Route::At("a".into()), |set| set.as_str() == "a");
        assert_eq!(routes.get(ONE), Some(&both));
        assert!(
            both.target(ONE, Mode::Write).is_err()
                && both.target(ONE, Mode::Read) == Ok(Some(&"b".into()))
        );
        routes.settle(ONE, Route::At("b".into()), |_| true);
        assert_eq!(routes.get(ONE), Some(&Route::At("b".into())));
    }

    #[test]
    fn reads_go_to_the_nearest_fit_member_and_take_turns_only_among_the_fit() {
        let order = |favourite, turn| {
            let members = [('d', false, 0.0), ('f', true, 2.0), ('r', true, 1.0), ('m', true, 1.0)];
            let candidate = |(member, is_up, distance)| Candidate {
                member,
                is_up,
                is_lagging: false,
                is_master: member == 'm',
                distance,
            };
            String::from_iter(rank(members.map(candidate).into(), Preference { favourite, turn }))
        };
        let orders = [(Nearest, None), (Replica, None), (Nearest, Some(2)), (Replica, Some(3))]
            .map(|(favourite, turn)| order(favourite, turn));
        assert_eq!(orders, ["mrfd", "rfmd", "fmrd", "frmd"]);
    }
}

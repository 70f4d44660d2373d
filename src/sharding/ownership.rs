//! Whose a bucket is, judged from this replica set's row and from those of the others.

use crate::proto::vshard::{Bucket, BucketStat, Generation, SetId, Status};

/// What the masters of the other replica sets say of one bucket.
#[derive(Debug, Default)]
pub struct Survey {
    pub sightings: Vec<(SetId, BucketStat)>,
    /// Every set has answered, and the bucket's peer is one of them.
    pub is_complete: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Resolution {
    Wait,
    /// The rows to write, in order. Each step is one that vshard's replicas accept.
    Become(Vec<Bucket>),
}

impl Survey {
    fn find(&self, is_so: impl Fn(&SetId, &Bucket) -> bool) -> Option<&SetId> {
        self.sightings.iter().find(|(set, seen)| is_so(set, &seen.row)).map(|(set, _)| set)
    }

    /// A set that shows the transfer of a `sending` or `sent` bucket to have arrived.
    pub fn heir_of(&self, own: &Bucket) -> Option<&SetId> {
        self.find(|set, row| {
            row.generation > own.generation
                || row.status.is_readable() && is_same_trip(own, set, row)
        })
    }

    /// A set that holds a later copy of a bucket which is readable here, and that copy's generation.
    pub fn usurper_of(&self, own: &Bucket) -> Option<(&SetId, Generation)> {
        let readable = self.sightings.iter().filter(|(_, seen)| seen.row.status.is_readable());
        let latest = readable
            .map(|(set, seen)| (set, seen.row.generation))
            .max_by_key(|(_, generation)| *generation);
        latest.filter(|(_, generation)| *generation > own.generation)
    }

    /// Whether a transfer whose first chunk has just come is long over. `row` is the one that it would make.
    pub fn has_overtaken(&self, row: &Bucket) -> bool {
        let is_past = |other: &Bucket| {
            other.status.is_writable() || matches!(other.status, Status::Readonly | Status::Sent)
        };
        row.generation != Generation::NONE
            && self
                .find(|_, other| {
                    other.generation > row.generation
                        || other.generation == row.generation && is_past(other)
                })
                .is_some()
    }

    /// Decides on a bucket whose transfer has broken off.
    ///
    /// | Here | Elsewhere | It becomes |
    /// |---|---|---|
    /// | `readonly` | A later copy is readable | `sent` |
    /// | `readonly` | Anything else | `active` |
    /// | `sending` | It has arrived | `sent` |
    /// | `sending` | The receiver is still `receiving` it | Wait: the receiver gives up first |
    /// | `receiving` | The sender is still at work | Wait |
    /// | `receiving` | The sender has it readable, or it has moved on | `garbage` |
    /// | Either | Anything else, and every set has answered | `active` |
    pub fn resolve(&self, own: &Bucket) -> Resolution {
        let to = |status| Resolution::Become(vec![own.with(status)]);
        let at_peer = self.sightings.iter().find(|(set, _)| own.peer.as_ref() == Some(set));
        match own.status {
            Status::Readonly => match self.usurper_of(own) {
                Some((owner, _)) => Resolution::Become(surrender(own, owner)),
                None => to(Status::Active),
            },
            Status::Sending if self.heir_of(own).is_some() => to(Status::Sent),
            Status::Sending
                if at_peer.is_some_and(|(set, seen)| {
                    seen.is_transferring
                        || seen.row.status == Status::Receiving && is_same_trip(own, set, &seen.row)
                }) =>
            {
                Resolution::Wait
            }
            Status::Receiving
                if at_peer.is_some_and(|(_, seen)| {
                    seen.is_transferring && seen.row.generation <= own.generation
                }) =>
            {
                Resolution::Wait
            }
            Status::Receiving if self.find(|set, row| outranks(own, set, row)).is_some() => {
                to(Status::Garbage)
            }
            Status::Sending | Status::Receiving if self.is_complete => to(Status::Active),
            _ => Resolution::Wait,
        }
    }
}

/// Whether `row` of `set` has come from the transfer that `own` is the sender's row of.
fn is_same_trip(own: &Bucket, set: &SetId, row: &Bucket) -> bool {
    match row.generation {
        Generation::NONE => own.peer.as_ref() == Some(set) || own.generation == Generation::NONE,
        generation => generation == own.generation,
    }
}

/// Whether `row` of `set` has a better claim than the `receiving` row `own`.
fn outranks(own: &Bucket, set: &SetId, row: &Bucket) -> bool {
    match row.status.is_readable() {
        true => row.generation >= own.generation || own.peer.as_ref() == Some(set),
        // After an old sender, a leftover of an earlier transfer has the higher generation.
        false => row.generation > own.generation && own.generation != Generation::NONE,
    }
}

/// The rows by which a `readonly` bucket is given up to `owner` without a transfer.
pub fn surrender(readonly: &Bucket, owner: &SetId) -> Vec<Bucket> {
    let sending = readonly.sending_to(owner);
    vec![sending.clone(), sending.with(Status::Sent)]
}

#[cfg(test)]
mod tests {
    use Status::*;

    use super::*;
    use crate::proto::vshard::BucketId;

    fn row(status: Status, generation: u32) -> Bucket {
        Bucket {
            id: BucketId(1),
            status,
            peer: Some("peer".into()),
            generation: Generation(generation),
        }
    }

    /// A set whose name ends in `!` is at work on the bucket.
    fn survey(seen: &[(&str, Status, u32)], is_complete: bool) -> Survey {
        let sighting = |&(set, status, generation): &(&str, _, _)| {
            (
                set.trim_end_matches('!').into(),
                BucketStat { row: row(status, generation), is_transferring: set.ends_with('!') },
            )
        };
        Survey { sightings: seen.iter().map(sighting).collect(), is_complete }
    }

    #[test]
    fn a_broken_transfer_is_resolved_by_the_table() {
        // The outcomes are for when all have answered, and for when some set has not.
        for (own, seen, outcomes) in [
            (Readonly, &[][..], [Some(Active); 2]),
            (Readonly, &[("peer", Receiving, 3)], [Some(Active); 2]),
            (Readonly, &[("other", Active, 3)], [Some(Sent); 2]),
            (Sending, &[], [Some(Active), None]),
            (Sending, &[("peer", Garbage, 2)], [Some(Active), None]),
            (Sending, &[("peer", Receiving, 1)], [Some(Active), None]),
            (Sending, &[("peer", Receiving, 2)], [None; 2]),
            (Sending, &[("peer", Receiving, 0)], [None; 2]),
            (Sending, &[("peer", Pinned, 2)], [Some(Sent); 2]),
            (Sending, &[("peer", Active, 0)], [Some(Sent); 2]),
            (Sending, &[("other", Active, 3)], [Some(Sent); 2]),
            (Sending, &[("restored", Active, 0)], [Some(Active), None]),
            (Receiving, &[], [Some(Active), None]),
            (Receiving, &[("peer!", Sending, 2)], [None; 2]),
            (Receiving, &[("peer!", Sent, 2)], [None; 2]),
            (Receiving, &[("peer!", Sending, 3)], [Some(Garbage); 2]),
            (Receiving, &[("peer", Sending, 2)], [Some(Garbage); 2]),
            (Receiving, &[("peer", Active, 1)], [Some(Garbage); 2]),
            (Receiving, &[("peer", Sent, 2)], [Some(Active), None]),
            (Receiving, &[("peer", Sent, 2), ("other", Active, 3)], [Some(Garbage); 2]),
            (Receiving, &[("peer", Sent, 2), ("restored", Active, 0)], [Some(Active), None]),
        ] {
            let found = [true, false].map(|is_complete| {
                match survey(seen, is_complete).resolve(&row(own, 2)) {
                    Resolution::Wait => None,
                    Resolution::Become(rows) => rows.last().map(|row| row.status),
                }
            });
            assert_eq!(found, outcomes, "{own} here, and {seen:?}");
        }
    }

    #[test]
    fn a_sent_bucket_has_an_heir_only_once_another_set_serves_it() {
        let has_heir = |seen| survey(&[seen], true).heir_of(&row(Sent, 2)).is_some();
        assert!(has_heir(("peer", Active, 2)) && has_heir(("other", Sent, 3)));
        assert!(
            !has_heir(("peer", Receiving, 2))
                && !has_heir(("peer", Garbage, 2))
                && !has_heir(("restored", Active, 1))
        );
    }

    #[test]
    fn a_first_chunk_is_late_once_its_generation_has_been_settled_anywhere() {
        let is_late = |seen| survey(&[seen], true).has_overtaken(&row(Receiving, 2));
        assert!(
            is_late(("peer", Active, 2))
                && is_late(("peer", Sent, 2))
                && is_late(("other", Receiving, 3))
        );
        assert!(!is_late(("peer", Sending, 2)) && !is_late(("other", Sent, 1)));
    }
}

//! A receiver's check that it gets every chunk of a bucket, and from one transfer.
//!
//! This is kept in memory on purpose. A master that has not seen a transfer from its first chunk on
//! cannot know what it lacks, and refuses the rest.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::proto::vshard::{Bucket, BucketId, Chunk, Fault, Generation, Status};

/// Recovery leaves a bucket alone for this long after a chunk.
const GRACE: Duration = Duration::from_millis(500);

/// `C` tells connections apart.
pub struct Intakes<C>(BTreeMap<BucketId, Intake<C>>);

struct Intake<C> {
    connection: C,
    chunks: u64,
    last: Instant,
}

impl<C> Default for Intakes<C> {
    fn default() -> Self {
        Self(BTreeMap::new())
    }
}

impl<C: PartialEq> Intakes<C> {
    /// `row` is the bucket's, if it has one. Returns how many chunks have come before. Unless this one is
    /// then [`taken`](Self::taken), all later ones are refused.
    pub fn admit(
        &mut self,
        chunk: &Chunk,
        row: Option<&Bucket>,
        connection: &C,
    ) -> Result<u64, Fault> {
        let Chunk { bucket, sender, label, .. } = chunk;
        let refuse = |reason: &str| Err(Fault::wrong_bucket(*bucket, reason, Some(sender)));
        let row = match row {
            None if label.is_last => {
                return refuse("last message is received, but the bucket does not exist anymore");
            }
            None if label.sequence.is_some_and(|sequence| sequence > 0) => {
                return refuse("its first chunk did not come to this master");
            }
            None => return Ok(0),
            Some(row) => row,
        };
        if row.status != Status::Receiving {
            return refuse(&format!(
                "bucket state is changed: was receiving, became {}",
                row.status
            ));
        }
        if row.generation != label.generation {
            let (had, now) = (row.generation.0, label.generation.0);
            return refuse(&format!("bucket state is changed: had generation {had}, now {now}"));
        }
        // Only the connection tells one transfer of an old vshard from the next.
        let is_foreign = |intake: &Intake<C>| {
            row.generation == Generation::NONE && intake.connection != *connection
        };
        if row.peer.as_ref() != Some(sender) || self.0.get(bucket).is_some_and(is_foreign) {
            return refuse("it is being received in another transfer");
        }
        match self.0.remove(bucket) {
            Some(Intake { chunks, .. })
                if label.sequence.is_none_or(|sequence| sequence == chunks) =>
            {
                Ok(chunks)
            }
            Some(_) => refuse("a chunk is missing"),
            None => refuse(
                "a chunk may be missing, since an earlier one failed or came to another master",
            ),
        }
    }

    /// `chunks` includes this one.
    pub fn taken(&mut self, bucket: BucketId, chunks: u64, connection: C, now: Instant) {
        self.0.insert(bucket, Intake { connection, chunks, last: now });
    }

    pub fn is_lively(&self, bucket: BucketId, now: Instant) -> bool {
        self.0.get(&bucket).is_some_and(|intake| now < intake.last + GRACE)
    }

    pub fn forget(&mut self, bucket: BucketId) {
        self.0.remove(&bucket);
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::proto::vshard::Values;

    /// Each chunk is its generation, its sequence and its connection. A master has had the first already.
    fn taken(first: (u32, u8), chunks: &[(u32, Option<u64>, u8)]) -> Vec<bool> {
        let (mut intakes, id, now) = (Intakes::default(), BucketId(1), Instant::now());
        let row = Bucket {
            id,
            status: Status::Receiving,
            peer: Some("a".into()),
            generation: Generation(first.0),
        };
        intakes.taken(id, 1, first.1, now);
        let take = |&(generation, sequence, connection): &_| {
            let arguments = json!([1, "a", [], {"generation": generation, "sequence": sequence}]);
            let before = intakes.admit(
                &Chunk::decode(Values::of(&arguments)).unwrap(),
                Some(&row),
                &connection,
            );
            before.map(|before| intakes.taken(id, before + 1, connection, now)).is_ok()
        };
        chunks.iter().map(take).collect()
    }

    #[test]
    fn nothing_is_taken_after_a_gap() {
        assert_eq!(
            taken((1, 0), &[(1, Some(1), 0), (1, Some(3), 0), (1, Some(2), 0), (1, None, 0)]),
            [true, false, false, false]
        );
    }

    #[test]
    fn a_late_chunk_of_another_transfer_does_not_disturb_this_one() {
        assert_eq!(
            taken((2, 0), &[(1, Some(1), 1), (2, Some(1), 0), (2, None, 1)]),
            [false, true, true]
        );
        assert_eq!(taken((0, 0), &[(0, None, 1), (0, None, 0)]), [false, true]);
    }
}

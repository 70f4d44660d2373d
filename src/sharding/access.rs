//! Whether a storage serves a call for a bucket, and if not, where it sends the router.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use crate::proto::vshard::{Bucket, BucketId, Fault, Generation, Mode, SetId, Status};

/// By then every router has discovered the new owner, which may itself have left the cluster.
const FORWARDING_TIME: Duration = Duration::from_secs(120);

/// What a storage knows of its buckets beyond their rows. Each map has at most one entry for each bucket.
#[derive(Debug, Default, Clone)]
pub struct Hints {
    /// Another replica set holds a later generation of these, so this node's data is older than a transfer.
    pub usurped: BTreeMap<BucketId, (SetId, Generation)>,
    /// This says where collected buckets went, and when.
    pub departed: BTreeMap<BucketId, (SetId, Instant)>,
}

impl Hints {
    pub fn usurper_of(&self, row: &Bucket) -> Option<&SetId> {
        let (owner, generation) = self.usurped.get(&row.id)?;
        (row.status.is_readable() && row.generation < *generation).then_some(owner)
    }

    pub fn forwarding_address(&self, bucket: BucketId, now: Instant) -> Option<&SetId> {
        self.departed.get(&bucket).filter(|(_, at)| now < *at + FORWARDING_TIME).map(|(to, _)| to)
    }

    pub fn not_found(&self, bucket: BucketId, now: Instant) -> Fault {
        Fault::wrong_bucket(bucket, "Not found", self.forwarding_address(bucket, now))
    }

    pub fn check(&self, row: &Bucket, mode: Mode) -> Result<(), Fault> {
        match self.usurper_of(row) {
            Some(owner) => Err(Fault::wrong_bucket(
                row.id,
                format_args!("replicaset {owner} has a later copy"),
                Some(owner),
            )),
            None => check_status(row, mode),
        }
    }
}

pub fn check_status(Bucket { id, status, peer, .. }: &Bucket, mode: Mode) -> Result<(), Fault> {
    match (mode, status) {
        (_, Status::Active | Status::Pinned) | (Mode::Read, Status::Readonly | Status::Sending) => {
            Ok(())
        }
        (Mode::Write, Status::Readonly | Status::Sending | Status::Receiving) => {
            Err(Fault::in_transfer(*id, peer.as_ref()))
        }
        _ => Err(Fault::wrong_bucket(
            *id,
            format_args!("{} is prohibited", mode.name()),
            peer.as_ref(),
        )),
    }
}

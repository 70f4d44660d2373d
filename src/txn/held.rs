//! The replies of one batch that wait for a commit.

use super::commits::Loss;
use super::{Answered, Effect, SessionId};
use crate::proto::reply::Reply;
use crate::proto::{Select, SyncId, UserId};
use crate::storage::limbo::SeqNo;
use crate::storage::{Database, Visibility};

pub struct Held {
    pub session: SessionId,
    pub replies: Vec<u8>,
    requests: Vec<HeldRequest>,
}

struct HeldRequest {
    sync: SyncId,
    /// Its reply ends here.
    end: usize,
    /// How much of the synchronous queue it has seen.
    seq_no: SeqNo,
    read: Option<Box<HeldRead>>,
}

/// A read is kept, so that a failed write costs it nothing but a second run.
pub type HeldRead = (UserId, Select<'static>);

impl Held {
    pub fn new(session: SessionId, replies: Vec<u8>, count: usize) -> Self {
        Self { session, replies, requests: Vec::with_capacity(count) }
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    /// Notes the reply that has just been added.
    #[inline]
    pub fn note(&mut self, sync: SyncId, database: &Database, read: Option<Box<HeldRead>>) {
        self.requests.push(HeldRequest {
            sync,
            end: self.replies.len(),
            seq_no: database.limbo().end(),
            read,
        });
    }

    /// Whether the first of the requests waits for no quorum.
    pub fn starts_unqueued(&self, database: &Database) -> bool {
        self.requests.first().is_some_and(|first| first.seq_no <= database.logged_limbo().decided)
    }

    pub fn release(self) -> Effect {
        let (count, held_size) = (self.requests.len(), self.replies.len());
        Effect::Answered(
            self.session,
            Answered { replies: self.replies, count, calls: 0, held_size },
        )
    }

    pub fn fail(mut self, loss: &mut Loss, is_written: bool, database: &mut Database) -> Effect {
        let (count, held_size) = (self.requests.len(), self.replies.len());
        let (good, lost) = self.requests.split_at(
            self.requests.partition_point(|request| is_written && request.seq_no <= loss.safe),
        );
        self.replies.truncate(good.last().map_or(0, |last| last.end));
        for HeldRequest { sync, read, .. } in lost {
            let schema_version = database.schema_version(Visibility::Committed);
            let reply = Reply { sync: *sync, schema_version };
            match read.as_deref() {
                Some((user, select)) => reply.data(&mut self.replies, |out| {
                    database.select(*user, select, Visibility::Committed, out)
                }),
                None => reply.error(&loss.next_error(), &mut self.replies),
            }
        }
        Effect::Answered(
            self.session,
            Answered { replies: self.replies, count, calls: 0, held_size },
        )
    }
}

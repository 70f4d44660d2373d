//! Linearizable reads, while they wait for the node to be known to be up to date.

use std::time::Instant;

use super::data::Data;
use super::raft::node_state;
use super::{Answer, Effect, Execute, Token, stopping};
use crate::consensus::{Read, Wakeup};
use crate::proto::{Code, Error, Result};
use crate::storage::Visibility;

pub struct PendingRead {
    read: Read,
    deadline: Instant,
    reader: Reader,
}

pub enum Reader {
    Host(Token),
    /// A batch with a linearizable BEGIN in it. At most one per session.
    Batch(Box<Execute>),
}

impl Data {
    pub(super) fn linearize(&mut self, reader: Reader) {
        if self.raft.rules.own.is_none() {
            let refusal = Error::unsupported("linearizable reads on a node that is no member");
            return self.finish_read(reader, Err(refusal));
        }
        let deadline = self.env.now() + self.raft.rules.queue_timeout;
        self.reads.push(PendingRead { read: self.raft.consensus.begin_read(), deadline, reader });
        self.settle();
    }

    pub(super) fn review_reads(&mut self, now: Instant, wakeup: &mut Wakeup) {
        for mut pending in std::mem::take(&mut self.reads) {
            let Self { raft, database, .. } = &self;
            let (node_state, shown) = (
                node_state(database, &raft.rules, false, now),
                database.vclock(Visibility::Committed),
            );
            let outcome = if self.is_closed {
                Err(stopping())
            } else if raft.consensus.may_read(&mut pending.read, shown, &node_state) {
                Ok(())
            } else if wakeup.has_come(pending.deadline, now) {
                Err(Code::TIMEOUT.error(format!(
                    "Timeout exceeded: a linearizable read needs a leader, and {} members, this one \
                     included, that follow this node; see box.info",
                    raft.rules.read_quorum()
                )))
            } else {
                self.reads.push(pending);
                continue;
            };
            self.finish_read(pending.reader, outcome);
        }
    }

    fn finish_read(&mut self, reader: Reader, outcome: Result<()>) {
        match reader {
            Reader::Host(token) => {
                self.effects.push(Effect::Reply(token, outcome.map(|()| Answer::Done)))
            }
            Reader::Batch(mut batch) => {
                batch.linearized = Some(outcome);
                self.linearized.push_back(*batch);
            }
        }
    }
}

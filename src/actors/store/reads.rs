//! Linearizable reads, while they wait for the node to be known to be up to date.

use std::time::Instant;

use actix::{Context, Handler, Message};

use super::consensus::node_state;
use super::{Data, Store};
use crate::actors::session::Responder;
use crate::actors::stopping;
use crate::proto::{Code, Error, Result};
use crate::replication::consensus::{Read, Wakeup};
use crate::storage::Visibility;

/// Answered once reads on this node show every synchronous write that was acknowledged before.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Linearize(pub Responder);

pub struct PendingRead {
    read: Read,
    deadline: Instant,
    reader: Reader,
}

pub enum Reader {
    Host(Responder),
    /// A batch with a linearizable BEGIN in it. At most one per session.
    Batch(super::Execute),
}

impl Data {
    pub(super) fn linearize(&mut self, reader: Reader) {
        if self.raft.rules.own.is_none() {
            let refusal = Error::unsupported("linearizable reads on a node that is no member");
            return self.finish_read(reader, Err(refusal));
        }
        let deadline = Instant::now() + self.raft.rules.queue_timeout;
        self.reads.push(PendingRead { read: self.raft.consensus.begin_read(), deadline, reader });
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
            Reader::Host(responder) => responder.returns(outcome.as_ref().map(|()| None)),
            Reader::Batch(mut batch) => {
                batch.linearized = Some(outcome);
                self.core.store.do_send(batch);
            }
        }
    }
}

impl Handler<Linearize> for Store {
    type Result = ();

    fn handle(&mut self, Linearize(responder): Linearize, _: &mut Context<Self>) {
        self.with_gate(|data| data.linearize(Reader::Host(responder)));
    }
}

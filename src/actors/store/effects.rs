//! Carrying out what the core has decided.

use actix::WeakAddr;
use tokio::sync::oneshot;
use tracing::{info, warn};

use super::{Ask, Store, Waiting, stores, worker};
use crate::actors::checkpointer::Checkpoint;
use crate::actors::manager::{Acknowledge, Describe, MembershipChanged};
use crate::actors::manager::{Reconfigure, Resume, StartRejoin};
use crate::actors::session::{Attached, BatchExecuted, Responder};
use crate::actors::sharder::{Client, ShardCall};
use crate::actors::wal_writer::{RolledBack, Rotate};
use crate::config::Form;
use crate::proto::Result;
use crate::proto::reply::Reply;
use crate::proto::vshard::Values;
use crate::txn::{Call, Effect, Executed, Input, Question, SessionId};

impl Store {
    pub(super) fn carry_out_effects(&mut self) {
        let mut effects = std::mem::take(&mut self.effects);
        self.logic.take_effects(&mut effects);
        for effect in effects.drain(..) {
            self.carry_out(effect);
        }
        self.effects = effects;
    }

    fn carry_out(&mut self, effect: Effect) {
        match effect {
            Effect::Append(append) => self.core.wal.do_send(*append),
            Effect::Rotate => self.core.wal.do_send(Rotate),
            Effect::RolledBack => self.core.wal.do_send(RolledBack),

            Effect::Executed(executed) => self.return_batch(executed),
            Effect::Answered(session, answered) => {
                if let Some(session) = self.sessions.get(&session) {
                    session.do_send(answered);
                }
            }
            Effect::Forward(session, reply, call) => {
                if let Err(error) = self.forward(session, reply, *call) {
                    self.responder(session, reply).returns(Err(&error));
                }
            }
            Effect::Reply(token, answer) => {
                if let Some(Waiting::Question(on_answer)) = self.waiting.remove(&token) {
                    on_answer(answer);
                }
            }
            Effect::Finished(token, outcome) => {
                if let Some(Waiting::Job { reply, .. }) = self.waiting.remove(&token) {
                    _ = reply.send(*outcome);
                }
            }
            Effect::Applied(token, outcome) => {
                if let Some(Waiting::Rows { feed, .. }) = self.waiting.get(&token) {
                    feed.report(outcome);
                }
            }
            Effect::Release(token) => _ = self.waiting.remove(&token),

            Effect::PublishEvents(events) => _ = self.publishers.events.send_replace(*events),
            Effect::PublishBuckets(view) => _ = self.publishers.bucket_view.send_replace(*view),
            Effect::PublishRaftState(state) => {
                self.publishers
                    .raft_state
                    .send_if_modified(|old| std::mem::replace(old, *state) != *old);
            }
            Effect::MembershipChanged(members) => {
                self.core.manager.do_send(MembershipChanged(*members))
            }
            Effect::AccessChanged => {
                self.authorizations.review(&self.logic, || self.core.position())
            }
            Effect::LogStalled(Some(time)) => {
                warn!("a write to the WAL has not ended in {time:?}; check the disk")
            }
            Effect::LogStalled(None) => info!("the write to the WAL has ended"),
            Effect::Evacuate(evacuation) => {
                for store in stores().iter().filter_map(WeakAddr::upgrade) {
                    store.do_send(Input::Evacuate(evacuation.clone()));
                }
            }
            Effect::Build(mut build) => worker::spawn(&self.core, || {
                build.run();
                Some(Input::Built(build))
            }),
            Effect::Free(garbage) => worker::spawn(&self.core, || {
                drop(garbage);
                None
            }),
            Effect::Yield => {
                let store = self.core.store.clone();
                // It needs a task of its own, since a yield ends early if anything else wakes its task.
                actix_rt::spawn(async move {
                    tokio::task::yield_now().await;
                    store.do_send(Input::NextTurn);
                });
            }
        }
    }

    fn return_batch(&mut self, mut executed: Box<Executed>) {
        self.core.meters.requests.add(&executed.tally);
        let Some(session) = self.sessions.get(&executed.caller.session) else { return };
        let attached = executed.attachment.take().map(|attachment| {
            Box::new(Attached {
                sync: attachment.sync,
                request: *attachment.request,
                authorization: self.authorizations.issue(executed.caller.account),
                is_trusted: attachment.is_trusted,
                confirmed: None,
            })
        });
        session.do_send(BatchExecuted(executed, attached));
    }

    /// A call is carried out even if its connection has closed.
    fn responder(&self, session: SessionId, reply: Reply) -> Responder {
        match self.sessions.get(&session) {
            Some(session) => Responder::Client { session: session.clone(), reply },
            None => Responder::Host(oneshot::channel().0),
        }
    }

    fn forward(&self, session: SessionId, reply: Reply, call: Call) -> Result<()> {
        let (manager, responder) = (&self.core.manager, self.responder(session, reply));
        match call {
            Call::Info(status) => {
                manager.do_send(Describe { status: status.map(|it| *it), responder })
            }
            Call::Configure(arguments) => {
                manager.do_send(Reconfigure { form: Form::Box, arguments, responder })
            }
            Call::Resume(arguments) => manager.do_send(Resume::of_call(&arguments, responder)?),
            Call::Rejoin(arguments) => {
                manager.do_send(StartRejoin::of_call(&arguments, responder)?)
            }
            Call::Acknowledge => manager.do_send(Acknowledge(responder)),
            Call::Snapshot => self.core.checkpointer.do_send(Checkpoint(responder)),
            Call::ChangeRole(change) => {
                self.core.store.do_send(Ask::for_responder(Question::ChangeRole(change), responder))
            }
            Call::Vshard { function, arguments, rights } => {
                if let Responder::Client { session, reply } = responder {
                    let (arguments, caller) = (Values(arguments), Client { session, rights });
                    self.core.sharder.do_send(ShardCall { function, arguments, caller, reply });
                }
            }
        }
        Ok(())
    }
}

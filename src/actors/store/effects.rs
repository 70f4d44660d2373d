//! Carrying out what the Store's core has decided.

use actix::{Addr, Recipient, WeakAddr};
use tracing::{info, warn};

use super::worker::Priority;
use super::{Store, Waiting, stores};
use crate::actors::messages::{Ask, Client, CompareCall, Doubt, Route, ShardCall};
use crate::durability::{checkpoints, log};
use crate::machine::{CallToken, ReplyToken};
use crate::proto::reply::Reply;
use crate::proto::vshard::Values;
use crate::proto::{Error, Result};
use crate::replication::replicaset;
use crate::session;
use crate::txn::{Answered, Applied, Call, Effect, Events, Input, Question, SessionId};

/// These answer the built-in calls that need no connection.
#[derive(Clone)]
pub struct Callees {
    pub store: Addr<Store>,
    pub checkpointer: Recipient<checkpoints::Input>,
    pub manager: Recipient<replicaset::Input>,
    pub router: Recipient<Route>,
}

impl Callees {
    pub(super) fn call(&self, call: Call, token: CallToken) {
        let ask = |question, token: CallToken| {
            let token = ReplyToken::new(|answer: Result<_>| token.deliver(answer.map(|_| None)));
            self.store.do_send(Ask(question, token))
        };
        match call {
            Call::Manager(call) => self.manager.do_send(replicaset::Input::Call(call, token)),
            Call::Snapshot => self.checkpointer.do_send(checkpoints::Input::Checkpoint(token)),
            Call::ChangeRole(change) => ask(Question::ChangeRole(change), token),
            Call::Linearize => ask(Question::Linearize, token),
            Call::Router(call) => {
                let token =
                    ReplyToken::new(|it: Result<Values>| token.deliver(it.map(|it| Some(it.0))));
                self.router.do_send(Route(call, token))
            }
            Call::Comparison(_) | Call::Vshard { .. } => {
                token.deliver(Err(Error::unsupported("this call without a connection")))
            }
        }
    }
}

impl Store {
    pub(super) fn carry_out_effects(&mut self) {
        let mut effects = std::mem::take(&mut self.effects);
        self.core.take_effects(&mut effects);
        for effect in effects.drain(..) {
            self.carry_out(effect);
        }
        self.effects = effects;
    }

    fn carry_out(&mut self, effect: Effect) {
        let outputs = &self.outputs;
        match effect {
            Effect::Append(append) => outputs.wal.do_send(log::Input::Append(append)),
            Effect::Rotate => outputs.wal.do_send(log::Input::Rotate),
            Effect::RolledBack => outputs.wal.do_send(log::Input::RolledBack),
            Effect::Executed(executed) => {
                self.tell(executed.caller.session, session::Input::Executed(executed))
            }
            Effect::Answered(session, answered) => {
                self.tell(session, session::Input::Answered(answered))
            }
            Effect::Expel(session, reason) => self.tell(session, session::Input::Expel(reason)),
            Effect::Broadcast(key) => self.tell_watchers(&key),
            Effect::Forward(session, reply, call) => self.forward(session, reply, *call),
            Effect::Reply(token, answer) => {
                if let Some(Waiting::Question(reply)) = self.waiting.remove(&token) {
                    reply.deliver(answer);
                }
            }
            Effect::Finished(token, outcome) => {
                if let Some(Waiting::Job { reply, .. }) = self.waiting.remove(&token) {
                    _ = reply.send(*outcome);
                }
            }
            Effect::Applied(token, outcome) => {
                if let Some(Waiting::Rows(note)) = self.waiting.get(&token) {
                    note(outcome.map_or_else(Applied::Failed, Applied::Written));
                }
            }
            Effect::Release(token) => {
                if let Some(Waiting::Rows(note)) = self.waiting.remove(&token) {
                    note(Applied::Released);
                }
            }
            Effect::PublishEvents(events) => {
                let old = outputs.events.send_replace(Events::clone(&events));
                let instance = self.node.resources.instance;
                let has_changed =
                    |key: &&str| old.value(key, instance) != events.value(key, instance);
                Events::KEYS
                    .into_iter()
                    .filter(has_changed)
                    .for_each(|key| self.tell_watchers(key));
            }
            Effect::PublishBuckets(view) => _ = outputs.bucket_view.send_replace(*view),
            Effect::PublishRaftState(state) => {
                outputs.raft_state.send_if_modified(|old| std::mem::replace(old, *state) != *old);
            }
            Effect::MembershipChanged(members) => {
                outputs.callees.manager.do_send(replicaset::Input::MembershipChanged(members))
            }
            Effect::Doubt(doubts) => outputs.comparer.do_send(Doubt(doubts)),
            Effect::LogStalled(Some(time)) => {
                warn!("a write to the WAL has not ended in {time:?}; check the disk")
            }
            Effect::LogStalled(None) => info!("the write to the WAL has ended"),
            Effect::Evacuate(evacuation) => {
                for store in stores().iter().filter_map(WeakAddr::upgrade) {
                    store.do_send(Input::Evacuate(evacuation.clone()));
                }
            }
            Effect::Build(mut build) => self.start_worker(Priority::Low, || {
                build.run();
                Some(Input::Built(build))
            }),
            Effect::Scan(scan, mut executed) => self.start_worker(Priority::Normal, || {
                scan.run(&mut executed);
                Some(Input::Scanned(executed))
            }),
            Effect::Free(garbage) => self.start_worker(Priority::Low, || {
                drop(garbage);
                None
            }),
            Effect::Yield => {
                let store = outputs.callees.store.clone();
                // It needs a task of its own, since a yield ends early if anything else wakes its task.
                actix_rt::spawn(async move {
                    tokio::task::yield_now().await;
                    store.do_send(Input::NextTurn);
                });
            }
        }
    }

    fn tell_watchers(&self, key: &str) {
        for session in self.watchers.get(key).into_iter().flatten() {
            self.tell(*session, session::Input::EventsChanged);
        }
    }

    pub(super) fn tell(&self, session: SessionId, input: session::Input) {
        if let Some(session) = self.sessions.get(&session) {
            session.do_send(input);
        }
    }

    /// A built-in call is carried out even if its connection has closed.
    fn forward(&self, id: SessionId, reply: Reply, call: Call) {
        let (outputs, session) = (&self.outputs, self.sessions.get(&id).cloned());
        let caller = session.clone();
        if let Call::Router(call) = call {
            let token = ReplyToken::new(move |outcome: Result<Values>| {
                if let Some(session) = caller {
                    let answered = Answered::to_call(reply, outcome.as_ref().map(Values::items));
                    session.do_send(session::Input::Answered(answered));
                }
            });
            return outputs.callees.router.do_send(Route(call, token));
        }
        let token = CallToken::new(move |outcome| {
            if let Some(session) = caller {
                let values = outcome.as_ref().map(Option::as_deref);
                session.do_send(session::Input::Answered(Answered::to_call(reply, values)));
            }
        });
        match call {
            Call::Comparison(call) => {
                outputs.comparer.do_send(CompareCall { call, id, session, token })
            }
            Call::Vshard { function, arguments, rights } => {
                if let Some(session) = session {
                    let (arguments, caller) = (Values(arguments), Client { session, rights });
                    outputs.sharder.do_send(ShardCall { function, arguments, caller, reply });
                }
            }
            call => outputs.callees.call(call, token),
        }
    }
}

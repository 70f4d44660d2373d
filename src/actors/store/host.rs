//! Running the host's code: its own transactions, and the procedures that clients call.

use std::any::Any;
use std::fmt::Display;

use actix::{Context, Handler, Message};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tracing::error;

use super::commits::Waiter;
use super::routed::{Function, Rights};
use super::{Data, Store, WriteRules};
use crate::proto::vshard::{Mode, Values};
use crate::proto::{self, UserId, reply};
use crate::storage::{Database, Visibility, Writer};
use crate::typed::{Error, ErrorKind, Position, Result, Transaction, Work};

type Value = Box<dyn Any + Send>;
/// A variant of [`Job`] that takes a closure.
pub type JobKind = fn(Work<Value>) -> Job;
pub type Outcome = oneshot::Receiver<Result<(Value, Position)>>;

pub enum Job {
    /// As `admin`, like the next three. It runs on a read-only node too.
    Closure(Work<Value>),
    /// A closure that may write, and so must not decide anything by a follower's data.
    Write(Work<Value>),
    /// One write. If it is refused as read-only, it has seen no data.
    Statement(Work<Value>),
    /// A closure that only reads. It sees the committed data, and so waits for nothing.
    Read(Work<Value>),
    /// For a map-reduce. It gives [`Values`].
    Call { rights: Rights, function: String, arguments: Values },
}

/// A transaction. Answered once all that it has seen and written has committed, even if it
/// failed. `credit` bounds how many are under way.
#[derive(Message)]
#[rtype(result = "()")]
pub struct Transact {
    pub job: Job,
    pub reply: oneshot::Sender<Result<(Value, Position)>>,
    pub credit: OwnedSemaphorePermit,
}

/// One that has run, and waits for the WAL.
pub struct Finished {
    outcome: Result<Value>,
    reply: Promise,
    _credit: OwnedSemaphorePermit,
}

/// An answer that is owed even if the node fails.
struct Promise(Option<oneshot::Sender<Result<(Value, Position)>>>);

impl Promise {
    fn send(&mut self, outcome: Result<(Value, Position)>) {
        if let Some(reply) = self.0.take() {
            _ = reply.send(outcome);
        }
    }
}

impl Drop for Promise {
    fn drop(&mut self) {
        if self.0.is_some() {
            self.send(Err(Error::new(
                ErrorKind::OutcomeUnknown,
                "the node failed while this was on its way to the log",
            )));
        }
    }
}

fn position(database: &Database) -> Position {
    let replicaset = database.membership(Visibility::Committed).replicaset;
    Position::new(replicaset, database.vclock(Visibility::Committed))
}

impl Finished {
    pub fn release(mut self, database: &Database) {
        self.reply.send(self.outcome.map(|value| (value, position(database))));
    }

    pub fn fail(mut self, error: &proto::Error) {
        self.reply.send(Err(error.clone().into()));
    }
}

impl Data {
    pub(super) fn transact<T>(
        &mut self,
        user: UserId,
        name: impl Display,
        work: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        self.transact_under(&WriteRules::of(self), user, name, work)
    }

    fn serve_host(&mut self, Transact { job, reply, credit }: Transact) {
        self.look_for_dropped_views();
        let needs_master = matches!(job, Job::Write(_));
        if needs_master && let Err(refusal) = self.origin() {
            _ = reply.send(Err(proto::Error::from(refusal).into()));
            return;
        }
        let job = match job {
            Job::Read(work) => {
                _ = reply.send(self.read_committed(work));
                return;
            }
            job => job,
        };
        let is_single = matches!(job, Job::Statement(_));
        let outcome = self.run(job);
        if let Err(refusal) = &outcome
            && self.is_misdirected(is_single && refusal.kind() == ErrorKind::ReadOnly)
        {
            _ = reply.send(Err(refusal.clone()));
            return;
        }
        let reply = Promise(Some(reply));
        self.submit(Waiter::Host(Finished { outcome, reply, _credit: credit }));
    }

    fn read_committed(&self, work: Work<Value>) -> Result<(Value, Position)> {
        let (WriteRules { origin, quota, now }, user) = (WriteRules::of(self), UserId::ADMIN);
        let mut fork = self.database.fork(Visibility::Committed);
        let value =
            fork.transact(Writer { user, quota }, &origin, now, |it| work(&mut Transaction(it)));
        let value = value.unwrap_or_else(|panic| Err(Error::panicked("the read", &*panic)))?;
        Ok((value, position(&self.database)))
    }

    fn run(&mut self, job: Job) -> Result<Value> {
        match job {
            Job::Closure(work) | Job::Write(work) | Job::Statement(work) | Job::Read(work) => {
                self.transact(UserId::ADMIN, "the transaction", work)
            }
            Job::Call { rights, function, arguments } => {
                let (function, rules) = (
                    Function::named(&function, &arguments.0, &self.core.hooks)?,
                    WriteRules::of(self),
                );
                let results = reply::Data::collect(|results| {
                    self.invoke(
                        function,
                        (rights, Mode::Write, &rules),
                        Visibility::Latest,
                        results,
                    )
                });
                Ok(Box::new(Values(results?)))
            }
        }
    }

    pub(super) fn transact_under<T>(
        &mut self,
        WriteRules { origin, quota, now }: &WriteRules,
        user: UserId,
        name: impl Display,
        work: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        let outcome =
            self.database.transact(Writer { user, quota: *quota }, origin, *now, |atomic| {
                work(&mut Transaction(atomic))
            });
        outcome.unwrap_or_else(|panic| {
            Err(Error::panicked(name, &*panic)).inspect_err(|error| error!("{error}"))
        })
    }
}

impl Store {
    pub(super) fn serve_host(&mut self) {
        while self.serve_host_once() {}
    }

    /// Returns whether one was waiting and could be served.
    pub(super) fn serve_host_once(&mut self) -> bool {
        if self.is_draining {
            self.parked_for_host.clear();
        }
        if self.parked_for_host.is_empty()
            || self.is_turn_over()
            || self.data.as_ref().is_none_or(Data::is_congested)
        {
            return false;
        }
        self.take_turn(|store, _| {
            if let (Some(data), Some(next)) = (&mut store.data, store.parked_for_host.pop_front()) {
                data.serve_host(next);
            }
        });
        true
    }
}

impl Handler<Transact> for Store {
    type Result = ();

    fn handle(&mut self, transaction: Transact, _: &mut Context<Self>) {
        self.parked_for_host.push_back(transaction);
        self.serve_host();
    }
}

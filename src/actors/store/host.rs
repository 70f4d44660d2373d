//! Running the host's code: its own transactions, and the procedures that clients call.

use std::any::Any;
use std::fmt::Display;

use actix::{Context, Handler, Message};
use tokio::sync::{OwnedSemaphorePermit, oneshot};
use tracing::error;

use super::commits::Waiter;
use super::routed::Function;
use super::{Data, Store, WriteRules};
use crate::proto::vshard::Values;
use crate::proto::{self, UserId, reply};
use crate::storage::{Database, Visibility, Writer};
use crate::typed::{Error, ErrorKind, Position, Result, Transaction, Work};

type Value = Box<dyn Any + Send>;
pub type Outcome = oneshot::Receiver<Result<(Value, Position)>>;

pub enum Job {
    /// As `admin`.
    Closure(Work<Value>),
    /// For a map-reduce. It gives [`Values`].
    Call { user: UserId, function: String, arguments: Values },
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

impl Finished {
    pub fn release(mut self, database: &Database) {
        let replicaset = database.membership(Visibility::Committed).replicaset;
        let position = Position::new(replicaset, database.vclock(Visibility::Committed));
        self.reply.send(self.outcome.map(|value| (value, position)));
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
        let outcome = self.run(job);
        if let Err(refusal) = &outcome
            && self.is_misdirected(refusal.kind() == ErrorKind::ReadOnly)
        {
            _ = reply.send(Err(refusal.clone()));
            return;
        }
        let reply = Promise(Some(reply));
        self.submit(Waiter::Host(Finished { outcome, reply, _credit: credit }));
    }

    fn run(&mut self, job: Job) -> Result<Value> {
        match job {
            Job::Closure(work) => self.transact(UserId::ADMIN, "the transaction", work),
            Job::Call { user, function, arguments } => {
                let (function, rules) = (
                    Function::named(&function, &arguments.0, &self.core.hooks)?,
                    WriteRules::of(self),
                );
                let results = reply::Data::collect(|results| {
                    self.invoke(function, (user, &rules), Visibility::Latest, results)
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

//! Running the host's code: its own transactions, and the procedures that clients call.

use std::any::Any;
use std::fmt::Display;

use tracing::error;

use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::routed::{Function, Rights};
use super::{Effect, Token};
use crate::proto::vshard::{Mode, Values};
use crate::proto::{self, UserId, reply};
use crate::storage::{Database, Visibility, Writer};
use crate::typed::{Error, ErrorKind, Position, Result, Transaction, Work};

pub type Value = Box<dyn Any + Send>;
/// A variant of [`Job`] that takes a closure.
pub type JobKind = fn(Work<Value>) -> Job;

pub enum Job {
    /// A closure that runs on a read-only node too. Every closure runs as `admin`.
    Closure(Work<Value>),
    /// A closure that may write, and so must not decide anything by a follower's data.
    Write(Work<Value>),
    /// One write. If it is refused as read-only, it has seen no data.
    Statement(Work<Value>),
    /// A closure that only reads. It sees the committed data, and so waits for nothing.
    Read(Work<Value>),
    /// The call of a map-reduce. It gives [`Values`].
    Call { rights: Rights, function: String, arguments: Values },
}

pub fn position(database: &Database) -> Position {
    let replicaset = database.membership(Visibility::Committed).replicaset;
    Position::new(replicaset, database.vclock(Visibility::Committed))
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

    pub(super) fn serve_host(&mut self, token: Token, job: Job) {
        self.look_for_dropped_views();
        let at_once = match (job, self.origin()) {
            (Job::Write(_), Err(refusal)) => Err(proto::Error::from(refusal).into()),
            (Job::Read(work), _) => self.read_committed(work),
            (job, _) => {
                let is_single = matches!(job, Job::Statement(_));
                match self.run(job) {
                    Err(error)
                        if self
                            .is_misdirected(is_single && error.kind() == ErrorKind::ReadOnly) =>
                    {
                        Err(error)
                    }
                    outcome => return self.submit(Waiter::Host(token, outcome)),
                }
            }
        };
        self.effects.push(Effect::Finished(token, at_once.into()));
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
                    Function::named(&function, &arguments.0, self.env.hooks())?,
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

//! Running the host's code: its own transactions, and the procedures that clients call.

use std::any::Any;
use std::fmt::Display;

use tracing::error;

use super::commits::Waiter;
use super::data::{Data, WriteRules};
use super::executor::Executor;
use super::routed::Invocation;
use super::routed::{Function, Rights};
use super::scripts::{self, Cause, Recipient, ScriptCall, Task, TriggersOf};
use super::{Effect, Token};
use crate::proto::vshard::{Mode, Values};
use crate::proto::{self, Code, Dml, UserId, reply};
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
    /// A `Write` that gives definitions. They are made right after it, so that no other write comes between.
    Migration(Work<Vec<Dml<'static>>>),
    /// One write. If it is refused as read-only, it has seen no data.
    Statement(Work<Value>),
    /// One write to a system space. It is suspended while an index is built for it.
    Definition(Box<Dml<'static>>),
    /// A closure that only reads. It sees the committed data, and so waits for nothing.
    Read(Work<Value>),
    /// The host's call of a procedure, which a read-only node refuses as it does a `Write`. It gives [`Values`].
    Procedure { function: String, arguments: Values },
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
        self.transact_under(&WriteRules::of(self), (user, Cause::Local), name, work)
    }

    /// Gives the job back if it is suspended.
    pub(super) fn serve_host(&mut self, token: Token, job: Job) -> Option<Job> {
        self.look_for_dropped_views();
        let is_single = matches!(job, Job::Statement(_) | Job::Definition(_));
        let (outcome, has_seen_pending) = match (job, self.origin()) {
            (Job::Write(_) | Job::Migration(_) | Job::Procedure { .. }, Err(refusal)) => {
                (Err(Error::from(proto::Error::from(refusal)).not_run()), false)
            }
            (Job::Procedure { function, arguments }, Ok(_)) => {
                return self
                    .serve_host(token, Job::Call { rights: Rights::ADMIN, function, arguments });
            }
            (Job::Migration(work), Ok(_)) => (self.migrate(work), true),
            (Job::Read(work), _) => (self.read_committed(work), false),
            (Job::Definition(dml), _) => match self.define(token, &dml) {
                Err(error) if error.code == Code::SUSPENDED => return Some(Job::Definition(dml)),
                defined => (defined.map_err(Error::from), true),
            },
            (Job::Closure(work) | Job::Write(work) | Job::Statement(work), _) => {
                (self.transact(UserId::ADMIN, "the transaction", work), true)
            }
            (Job::Call { rights, function, arguments }, _) => {
                match self.call(token, rights, &function, &arguments).transpose() {
                    Some(outcome) => (outcome, true),
                    None => return None,
                }
            }
        };
        self.release_build(token);
        let is_read_only = outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::ReadOnly);
        let outcome =
            if is_single && is_read_only { outcome.map_err(Error::not_run) } else { outcome };
        if has_seen_pending && !self.is_misdirected(is_single && is_read_only) {
            self.submit(Waiter::Host(token, outcome));
        } else {
            let outcome = outcome.map(|value| (value, position(&self.database)));
            self.effects.push(Effect::Finished(token, outcome.into()));
        }
        None
    }

    fn define(&mut self, token: Token, dml: &Dml) -> proto::Result<Value> {
        let (rules, user, requester) = (WriteRules::of(self), UserId::ADMIN, Some(token.into()));
        let (visibility, cause) = (Visibility::Latest, Cause::Local);
        Executor { data: self, user, visibility, transaction: None, requester, cause }
            .write(dml, &rules)?;
        Ok(Box::new(()))
    }

    fn migrate(&mut self, work: Work<Vec<Dml<'static>>>) -> Result<Value> {
        let (user, name) = (UserId::ADMIN, "the migration");
        let mut definitions = self.transact(user, name, work)?.into_iter();
        // The migration stands even if one fails. Its caller tries that again, and gets the error.
        _ = definitions.try_for_each(|dml| self.transact(user, name, |it| it.carry_out([dml])));
        Ok(Box::new(()))
    }

    fn read_committed(&self, work: Work<Value>) -> Result<Value> {
        let (WriteRules { origin, quota, now }, user) = (WriteRules::of(self), UserId::ADMIN);
        let mut fork = self.database.fork(Visibility::Committed);
        let value = fork
            .transact(Writer { user, quota }, &origin, now, |it| work(&mut Transaction::new(it)));
        value.unwrap_or_else(|panic| Err(Error::panicked("the read", &*panic)))
    }

    /// Gives `None` if a fiber is to answer.
    fn call(
        &mut self,
        token: Token,
        rights: Rights,
        function: &str,
        arguments: &Values,
    ) -> Result<Option<Value>> {
        let function = Function::named(function, &arguments.0, self.env.hooks())?;
        if let Function::Script(name, arguments) = function {
            let (code, effective) =
                (scripts::Code::Function(name), self.account_for_routed(rights, name)?);
            let (task, scripts) =
                (Task::for_recipient(Recipient::Host(token)), self.start_scripts(code)?);
            let call = ScriptCall {
                code,
                arguments,
                client: None,
                caller: rights.caller,
                effective,
                task,
            };
            self.call_script(&*scripts, &mut None, call);
            return Ok(None);
        }
        let (rules, visibility) = (&WriteRules::of(self), Visibility::Latest);
        let call = Invocation {
            rights,
            mode: Mode::Write,
            rules,
            visibility,
            requester: None,
            cause: Cause::Local,
        };
        let results = reply::Data::collect(|results| self.invoke(function, call, results));
        Ok(Some(Box::new(Values(results?))))
    }

    pub(super) fn transact_under<T>(
        &mut self,
        WriteRules { origin, quota, now }: &WriteRules,
        (user, cause): (UserId, Cause),
        name: impl Display,
        work: impl FnOnce(&mut Transaction) -> Result<T>,
    ) -> Result<T> {
        if self.database.has_stored_functions() {
            self.start_scripts_for_functions();
        }
        let triggers = self.scripts.triggers(cause);
        let outcome =
            self.database.transact(Writer { user, quota: *quota }, origin, *now, |atomic| {
                work(&mut Transaction::new(atomic.with_triggers(TriggersOf::erased(&triggers))))
            });
        outcome.unwrap_or_else(|panic| {
            Err(Error::panicked(name, &*panic)).inspect_err(|error| error!("{error}"))
        })
    }
}

//! The one executor of statements. IPROTO requests, routed calls and the host's calls all come here.
//!
//! A statement that would hold the Store up is *suspended*: it fails with [`Code::SUSPENDED`] and has changed
//! nothing. A write then waits for its [build](super::builds), and a read becomes a [scan](super::scans).

use super::data::{Data, WriteRules};
use super::scans::LongRead;
use super::scripts::{Cause, TriggersOf};
use crate::proto::{Code, Command, Dml, Names, Result, Select, UserId, Write, reply};
use crate::storage::{
    Answer, Database, Effort, Requester, Transaction, Triggers, Tuple, Visibility, Writer,
};

pub struct Executor<'a> {
    pub data: &'a mut Data,
    pub user: UserId,
    /// A read sees this, and so does the first statement of a transaction.
    pub visibility: Visibility,
    /// Without one, each write is a transaction of its own.
    pub transaction: Option<&'a mut Transaction>,
    /// Only a statement that has one can be suspended.
    pub requester: Option<Requester>,
    /// Triggers are told this.
    pub cause: Cause<'a>,
}

/// This holds the tuple that a write is answered with.
pub enum WriteResult {
    Pending(Answer),
    InTransaction(Option<Tuple>),
}

impl WriteResult {
    #[inline]
    pub fn tuple<'a>(&'a self, database: &'a Database) -> Option<&'a [u8]> {
        match self {
            Self::Pending(answer) => database.tuple(*answer),
            Self::InTransaction(tuple) => tuple.as_ref(),
        }
        .map(Tuple::bytes)
    }

    #[inline]
    pub fn into_tuple(self, database: &Database) -> Option<Tuple> {
        match self {
            Self::Pending(answer) => database.tuple(answer).cloned(),
            Self::InTransaction(tuple) => tuple,
        }
    }
}

/// Puts ids in the place of the names that a statement has for its space and its index.
pub fn resolve(database: &Database, command: &mut Command, names: &Names) -> Result<()> {
    match command {
        Command::Select(Select { space, index, .. })
        | Command::Write(Dml {
            space,
            write: Write::Update { index, .. } | Write::Delete { index, .. },
        }) => database.resolve(names, space, Some(index)),
        Command::Write(Dml { space, .. }) | Command::Truncate(space) => {
            database.resolve(names, space, None)
        }
        Command::Ping
        | Command::Id { .. }
        | Command::Eval { .. }
        | Command::Vote
        | Command::Login(_)
        | Command::Call { .. }
        | Command::Begin { .. }
        | Command::Commit { .. }
        | Command::Rollback
        | Command::Watch(..)
        | Command::Attach(_) => Ok(()),
    }
}

impl Executor<'_> {
    #[inline]
    pub fn write(
        self,
        dml: &Dml,
        WriteRules { origin, quota, now }: &WriteRules,
    ) -> Result<WriteResult> {
        let Self { data, user, visibility, transaction, requester, cause } = self;
        let writer = Writer { user, quota: *quota };
        let calls_functions = data.database.calls_functions(dml);
        if calls_functions {
            data.start_scripts_for_functions();
        }
        let triggers = data.scripts.triggers(cause);
        let is_watched = triggers.as_ref().is_some_and(|it| it.watch(dml.space).is_any());
        if transaction.is_some() || calls_functions || is_watched {
            let (triggers, database) = (TriggersOf::erased(&triggers), &mut data.database);
            let written = match transaction {
                Some(transaction) => {
                    let atomic = database.atomic(writer, origin, *now).with_triggers(triggers);
                    transaction.enter(atomic, visibility, |atomic| atomic.write(dml))
                }
                None => database
                    .transact(writer, origin, *now, |atomic| {
                        atomic.with_triggers(triggers).write(dml)
                    })
                    .unwrap_or_else(|panic| std::panic::resume_unwind(panic)),
            };
            return written.map(WriteResult::InTransaction);
        }
        let written =
            data.database.suspendable(requester, |it| it.write(dml, writer, origin, *now));
        if written.as_ref().is_err_and(|error| error.code == Code::SUSPENDED) {
            data.run_builds();
        }
        written.map(WriteResult::Pending)
    }

    #[inline]
    pub fn select(self, select: &Select, out: &mut reply::Data) -> Result<()> {
        let Self { data, user, visibility, transaction, requester, .. } = self;
        if let Some(transaction) = transaction {
            return transaction.select(&data.database, visibility, user, select, out);
        }
        let may_suspend = requester.is_some() && !data.must_read_in_place();
        let effort = if may_suspend { Effort::BRIEF } else { Effort::UNLIMITED };
        let selected = data.database.select_within(effort, user, select, visibility, out);
        if selected.as_ref().is_err_and(|error| error.code == Code::SUSPENDED) {
            data.scans.wanted =
                Some(LongRead { user, select: select.detached(), filtered: None }.into());
        }
        selected
    }
}

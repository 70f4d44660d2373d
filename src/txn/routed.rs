//! Running a function for a router.
//!
//! It runs in one step together with the check of its bucket. Only a script can yield, and so takes a reference on that.

use super::bucket_view::no_schema;
use super::data::{Data, WriteRules};
use super::executor::{self, Executor};
use super::scripts::Cause;
use crate::proto::msgpack::NIL;
use crate::proto::reply;
use crate::proto::vshard::{BucketId, Fault, Mode, Status};
use crate::proto::{Command, Error, Names, Result};
use crate::sharding::access::check_status;
use crate::sharding::reach;
use crate::storage::Requester;
use crate::storage::buckets::{self, Buckets};
use crate::storage::schema::{Account, is_built_in};
use crate::storage::{Database, Visibility};
use crate::typed::{Hooks, Procedure};

/// Those of whoever has called a function `vshard.*`.
#[derive(Debug, Clone, Copy)]
pub struct Rights {
    pub caller: Account,
    /// The function's owner, if it is `setuid`.
    pub effective: Account,
}

impl Rights {
    pub const ADMIN: Self = Self { caller: Account::ADMIN, effective: Account::ADMIN };
}

pub enum Function<'a> {
    Method(&'a str, Command<'a>, Names),
    Procedure(&'a str, Procedure, &'a [u8]),
    Script(&'a str, &'a [u8]),
}

impl<'a> Function<'a> {
    pub fn named(name: &'a str, arguments: &'a [u8], hooks: &Hooks) -> Result<Self> {
        match Command::of_method(name, arguments) {
            Some(method) => method.map(|(command, names)| Self::Method(name, command, names)),
            None => match hooks.procedures.get(name) {
                Some(procedure) => Ok(Self::Procedure(name, procedure.clone(), arguments)),
                None => Ok(Self::Script(name, arguments)),
            },
        }
    }

    pub fn only_reads(&self) -> bool {
        matches!(self, Self::Method(_, Command::Select(_), _))
    }
}

/// How a function is called.
pub struct Invocation<'a> {
    pub rights: Rights,
    pub mode: Mode,
    pub rules: &'a WriteRules,
    /// This and the rest are as for an [`Executor`].
    pub visibility: Visibility,
    pub requester: Option<Requester>,
    pub cause: Cause<'a>,
}

impl Data {
    pub(super) fn check_enabled(&self) -> Result<(), Fault> {
        self.storage_role.bucket_view.buckets()?;
        self.env.sharder_state().check_enabled()
    }

    pub(super) fn check_bucket(
        &self,
        bucket: BucketId,
        mode: Mode,
        visibility: Visibility,
    ) -> Result<(), Fault> {
        let (bucket_view, sharder_state) =
            (&self.storage_role.bucket_view, self.env.sharder_state());
        let buckets = match visibility {
            Visibility::Committed => bucket_view.buckets()?,
            Visibility::Latest => self
                .database
                .latest_space(buckets::NAME)
                .and_then(Buckets::of)
                .ok_or_else(no_schema)?,
        };
        let row = buckets
            .get(bucket)
            .ok_or_else(|| sharder_state.hints.not_found(bucket, self.env.now()))?;
        sharder_state.hints.check(&row, mode)?;
        match mode == Mode::Write && !bucket_view.is_master {
            true => Err(bucket_view.shard_identity()?.non_master()),
            false => Ok(()),
        }
    }

    /// Checks that a call which has begun in this bucket may go on.
    pub(super) fn check_held_bucket(&self, bucket: BucketId, mode: Mode) -> Result<(), Fault> {
        let buckets = self.database.latest_space(buckets::NAME).and_then(Buckets::of);
        match buckets.ok_or_else(no_schema)?.get(bucket) {
            Some(row) if row.status == Status::Readonly => Ok(()),
            // Its tuples stay until the calls that read them have ended.
            Some(row) if row.status == Status::Sent && mode == Mode::Read => Ok(()),
            Some(row) => check_status(&row, mode),
            None => Err(self.env.sharder_state().hints.not_found(bucket, self.env.now())),
        }
    }

    /// Gives the user as whom a routed call runs a script's function. The rights of the owner of vshard's own
    /// functions are lent for the application's alone.
    pub(super) fn account_for_routed(&self, rights: Rights, function: &str) -> Result<Account> {
        let access = self.database.access(Visibility::Committed);
        let account = if is_built_in(function) { rights.caller } else { rights.effective };
        match access.check_call(access.user_of(account)?, function) {
            Ok(user) => access.account(user),
            // As in vshard, the right to its own function is enough for a global.
            Err(_) if !is_built_in(function) && !access.has_function(function) => Ok(account),
            Err(denial) => Err(denial),
        }
    }

    /// Pushes the results of `function`.
    pub(super) fn invoke(
        &mut self,
        function: Function,
        Invocation { rights, mode, rules, visibility, requester, cause }: Invocation,
        results: &mut reply::Data,
    ) -> Result<()> {
        let access = self.database.access(Visibility::Latest);
        let (caller, user) = (access.user_of(rights.caller)?, access.user_of(rights.effective)?);
        let refusal = (mode == Mode::Read).then(reach::write_in_read_mode);
        let (name, mut command, names) = match function {
            Function::Method(name, command, names) => (name, command, names),
            Function::Script(..) => unreachable!("a fiber runs it"),
            Function::Procedure(name, procedure, arguments) => {
                let value = self.transact_under(
                    rules,
                    (user, cause),
                    format_args!("the procedure '{name}'"),
                    |it| {
                        it.0.refusal = refusal;
                        procedure(it, arguments)
                    },
                );
                let value = value.map_err(|error| error.into_wire())?;
                if value != NIL {
                    results.push(&value);
                }
                return Ok(());
            }
        };
        // The owner's rights are lent for the application's rows alone.
        let user = if reach::check_ordinary(name).is_ok() { user } else { caller };
        executor::resolve(&self.database, &mut command, &names)
            .map_err(|_| Error::no_such_procedure(name))?;
        let executor =
            Executor { data: self, user, visibility, transaction: None, requester, cause };
        let dml = match &command {
            Command::Select(select) => return executor.select(select, results),
            Command::Write(dml) => dml,
            Command::Truncate(space) => &Database::truncation(*space),
            _ => return Err(Error::no_such_procedure(name)),
        };
        refusal.map_or(Ok(()), Err)?;
        executor.data.check_direct_write(dml)?;
        if let Some(tuple) = executor.write(dml, rules)?.tuple(&self.database) {
            results.push(tuple);
        }
        Ok(())
    }
}

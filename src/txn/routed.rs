//! Running a function for a router.
//!
//! It runs in one step together with the check of its bucket, so a bucket needs no count of references.

use super::bucket_view::no_schema;
use super::data::{Data, WriteRules};
use crate::proto::msgpack::NIL;
use crate::proto::reply;
use crate::proto::vshard::{Fault, Mode, Routed};
use crate::proto::{Command, Error, Names, Result, Write};
use crate::sharding::reach;
use crate::storage::buckets::{self, Buckets};
use crate::storage::schema::Account;
use crate::storage::{Database, Visibility, Writer};
use crate::typed::{Hooks, Procedure};

/// Those of whoever has called a function `vshard.*`.
#[derive(Debug, Clone, Copy)]
pub struct Rights {
    pub caller: Account,
    /// The function's owner, if it is `setuid`.
    pub effective: Account,
    /// The caller has every right on this node.
    pub is_superuser: bool,
}

impl Rights {
    pub const ADMIN: Self =
        Self { caller: Account::ADMIN, effective: Account::ADMIN, is_superuser: true };
}

pub enum Function<'a> {
    Method(&'a str, Command<'a>, Names),
    Procedure(&'a str, Procedure, &'a [u8]),
}

impl<'a> Function<'a> {
    pub fn named(name: &'a str, arguments: &'a [u8], hooks: &Hooks) -> Result<Self> {
        match Command::of_method(name, arguments) {
            Some(method) => method.map(|(command, names)| Self::Method(name, command, names)),
            None => match hooks.procedures.get(name) {
                Some(procedure) => Ok(Self::Procedure(name, procedure.clone(), arguments)),
                None => Err(Error::no_such_procedure(name)),
            },
        }
    }

    pub fn only_reads(&self) -> bool {
        matches!(self, Self::Method(_, Command::Select(_), _))
    }
}

impl Data {
    pub(super) fn check_enabled(&self) -> Result<(), Fault> {
        self.storage_role.bucket_view.buckets()?;
        self.env.sharder_state().check_enabled()
    }

    pub(super) fn check_bucket(
        &self,
        Routed { bucket, mode, .. }: &Routed,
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
            .get(*bucket)
            .ok_or_else(|| sharder_state.hints.not_found(*bucket, self.env.now()))?;
        sharder_state.hints.check(&row, *mode)?;
        match *mode == Mode::Write && !bucket_view.is_master {
            true => Err(bucket_view.shard_identity()?.non_master()),
            false => Ok(()),
        }
    }

    /// Pushes its results. `visibility` is for one that only reads.
    pub(super) fn invoke(
        &mut self,
        function: Function,
        (rights, mode, rules): (Rights, Mode, &WriteRules),
        visibility: Visibility,
        results: &mut reply::Data,
    ) -> Result<()> {
        let access = self.database.access(Visibility::Latest);
        let (caller, user) = (access.user_of(rights.caller)?, access.user_of(rights.effective)?);
        let refusal = (mode == Mode::Read).then(reach::write_in_read_mode);
        let (name, mut command, names) = match function {
            Function::Method(name, command, names) => (name, command, names),
            Function::Procedure(name, procedure, arguments) => {
                let value = self.transact_under(
                    rules,
                    user,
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
        let database = &mut self.database;
        let resolve = |space, index| {
            database.resolve(&names, space, index).map_err(|_| Error::no_such_procedure(name))
        };
        let dml = match &mut command {
            Command::Select(select) => {
                resolve(&mut select.space, Some(&mut select.index))?;
                return database.select(user, select, visibility, results);
            }
            Command::Write(dml) => {
                let index = match &mut dml.write {
                    Write::Update { index, .. } | Write::Delete { index, .. } => Some(index),
                    _ => None,
                };
                resolve(&mut dml.space, index)?;
                &*dml
            }
            Command::Truncate(space) => {
                resolve(space, None)?;
                &Database::truncation(*space)
            }
            _ => return Err(Error::no_such_procedure(name)),
        };
        refusal.map_or(Ok(()), Err)?;
        self.check_direct_write(dml)?;
        let database = &mut self.database;
        let answer =
            database.write(dml, Writer { user, quota: rules.quota }, &rules.origin, rules.now)?;
        if let Some(tuple) = database.tuple(answer) {
            results.push(tuple.bytes());
        }
        Ok(())
    }
}

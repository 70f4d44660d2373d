//! A storage's side of a router's reads and writes. Each runs in one step together with the check of its buckets.

use std::cmp::Ordering;
use std::collections::BTreeSet;
use std::sync::Arc;

use itertools::Itertools;
use smallvec::SmallVec;

use super::data::{Data, WriteRules};
use super::executor::Executor;
use super::requests::Failure;
use super::scans::LongRead;
use super::scripts::Cause;
use crate::proto::msgpack::{self, Encode};
use crate::proto::vshard::{
    Action, BucketId, Fault, Mode, OnError, Outcome, Query, RowsCall, Served, Statement, Status,
};
use crate::proto::{
    Code, Dml, Error, IndexId, Result, Select, Shape, SpaceId, UserId, Write, reply,
};
use crate::sharding::{placement, query};
use crate::storage::buckets::{self, ShardIndex};
use crate::storage::schema::{Privileges, system};
use crate::storage::{Atomic, Change, Effort, Part, Requester, Space, Tuple, Visibility};

/// The most values of a sequence that one call takes.
pub const MAX_KEYS: u32 = 10_000;

/// The committed buckets that reads are served from, and the others that may have tuples here.
#[derive(Clone)]
pub struct Shown {
    served: Served,
    hidden: Arc<BTreeSet<BucketId>>,
}

/// How a call is made.
pub struct RowsContext<'a> {
    pub rules: &'a WriteRules,
    pub visibility: Visibility,
    pub requester: Option<Requester>,
    pub cause: Cause<'a>,
}

impl Data {
    /// Pushes the call's results.
    pub(super) fn serve_rows(
        &mut self,
        call: &RowsCall,
        RowsContext { rules, visibility, requester, cause }: RowsContext,
        results: &mut reply::Data,
    ) -> Result<(), Failure> {
        let bucket_view = &self.storage_role.bucket_view;
        if (call.needs_master || !call.only_reads()) && !bucket_view.is_master {
            return Err(Failure::Refused(
                bucket_view.shard_identity().map_err(Failure::Refused)?.non_master(),
            ));
        }
        let config = self.env.config();
        let (user, space) = self.resolve_rows(call, (&config.shard_index, config.bucket_count))?;
        match call.action {
            Action::Get { bucket, key } => {
                self.check_bucket(bucket, Mode::Read, visibility).map_err(Failure::Refused)?;
                let select = Select::by_key(space, IndexId::PRIMARY, key.into());
                let executor = Executor {
                    data: self,
                    user,
                    visibility,
                    transaction: None,
                    requester: None,
                    cause,
                };
                Ok(executor.select(&Select { shape: Shape::Unique, ..select }, results)?)
            }
            Action::Scan { bucket, query } => {
                if let Some(bucket) = bucket {
                    self.check_bucket(bucket, Mode::Read, Visibility::Committed)
                        .map_err(Failure::Refused)?;
                }
                let query: Query =
                    msgpack::deserialize(query).map_err(|_| Error::invalid_msgpack("a query"))?;
                let may_suspend = requester.is_some() && !self.must_read_in_place();
                Ok(self.scan((user, space), &query, &config.shard_index, may_suspend, results)?)
            }
            Action::Write { on_error, statements } => {
                rules.origin.clone()?;
                let statements: SmallVec<[_; 1]> = msgpack::items(statements)
                    .map(Statement::decode)
                    .try_collect()
                    .map_err(Error::from)?;
                let refusal = |it: &Statement| {
                    self.check_bucket(it.bucket, Mode::Write, Visibility::Latest).err()
                };
                let refusals: SmallVec<[_; 1]> = statements.iter().map(refusal).collect();
                // The router must send such a batch again as a whole.
                if let Some(fault) =
                    refusals.iter().flatten().find(|_| on_error != OnError::default())
                {
                    return Err(Failure::Refused(fault.clone()));
                }
                let batch = Batch { space, on_error, index: &config.shard_index };
                let written = self.transact_under(rules, (user, cause), "a router's write", |it| {
                    Ok(batch.write(&mut it.0, statements.into_iter().zip(refusals), results)?)
                });
                Ok(written.map_err(|error| error.into_wire())?)
            }
            Action::Keys { bucket, count } => {
                rules.origin.clone()?;
                self.check_bucket(bucket, Mode::Write, Visibility::Latest)
                    .map_err(Failure::Refused)?;
                let def = &self.database.space(space)?.def;
                self.database.access(Visibility::Latest).check_space(
                    user,
                    Privileges::WRITE,
                    def,
                )?;
                let taken =
                    self.transact_under(rules, (UserId::ADMIN, cause), "a router's keys", |it| {
                        Ok(it.0.take_keys(space, count.min(MAX_KEYS))?)
                    });
                let keys = taken.map_err(|error| error.into_wire())?;
                keys.into_iter().for_each(|key| results.push(Vec::new().int(key)));
                Ok(())
            }
        }
    }

    fn resolve_rows(
        &self,
        call: &RowsCall,
        sharding: (&ShardIndex, u32),
    ) -> Result<(UserId, SpaceId)> {
        let access = self.database.access(Visibility::Committed);
        let account = access.named(call.user).map_err(|error| {
            Code::ACCESS_DENIED.error(format!(
                "{error} on the storages; create the user and its grants there, or through a router that has no user of that name"
            ))
        })?;
        let is_plain =
            |space: &&Space| !system::contains(space.def.id) && space.def.name != buckets::NAME;
        let missing =
            || Code::NO_SUCH_SPACE.error(format!("Space '{}' does not exist", call.space));
        let space = self.database.latest_space(call.space).filter(is_plain).ok_or_else(missing)?;
        if placement::stamp(&self.database, space, sharding) != call.stamp {
            return Err(Code::WRONG_SCHEMA_VERSION.error(format!(
                "The router would put the rows of space '{}' in other buckets than this storage; give all nodes the same bucket_count and shard_index, and all storages the same keys",
                call.space
            )));
        }
        Ok((access.user_of(account)?, space.def.id))
    }

    fn shown(&mut self) -> Result<Shown, Fault> {
        let role = &mut self.storage_role;
        let buckets = role.bucket_view.buckets()?;
        let mut shown = role
            .shown
            .get_or_insert_with(|| {
                let ids = |is_readable| {
                    let statuses =
                        Status::ALL.into_iter().filter(move |it| it.is_readable() == is_readable);
                    statuses.flat_map(|status| buckets.with_status(status)).map(|row| row.id)
                };
                Shown { served: Served::of(ids(true)), hidden: Arc::new(ids(false).collect()) }
            })
            .clone();
        let hints = &self.env.sharder_state().hints;
        for row in hints.usurped.keys().filter_map(|id| buckets.get(*id)) {
            if hints.usurper_of(&row).is_some() {
                shown.served = shown.served.minus(Served::of([row.id]));
                Arc::make_mut(&mut shown.hidden).insert(row.id);
            }
        }
        Ok(shown)
    }

    fn scan(
        &mut self,
        (user, space): (UserId, SpaceId),
        query: &Query,
        index: &ShardIndex,
        may_suspend: bool,
        results: &mut reply::Data,
    ) -> Result<()> {
        let Shown { served, hidden } = self.shown().map_err(|fault| fault.raised())?;
        let space = self.database.space(space)?;
        let (select, mut filter) = query::compile(space, query)?;
        let part = index.of(space).filter(|_| !hidden.is_empty()).map(|it| it.def.parts[0].clone());
        filter.hidden = part.map(|part| (part, hidden));
        let read = LongRead { user, select, filtered: Some((served, filter)) };
        let effort = if may_suspend { Effort::BRIEF } else { Effort::UNLIMITED };
        let outcome = read.run(&mut self.database, effort, results);
        if outcome.as_ref().is_err_and(|error| error.code == Code::SUSPENDED) {
            self.scans.wanted = Some(read.into());
        }
        outcome
    }
}

struct Batch<'a> {
    space: SpaceId,
    on_error: OnError,
    index: &'a ShardIndex,
}

impl Batch<'_> {
    fn write<'a>(
        &self,
        atomic: &mut Atomic,
        statements: impl Iterator<Item = (Statement<'a>, Option<Fault>)>,
        results: &mut reply::Data,
    ) -> Result<()> {
        let start = self.on_error.rolls_back.then(|| atomic.savepoint()).transpose()?;
        let (mut outcomes, mut has_failed) = (SmallVec::<[_; 1]>::new(), false);
        for (statement, refusal) in statements {
            outcomes.push(match refusal {
                Some(fault) => Outcome::Failed(fault),
                None if has_failed && self.on_error.stops => Outcome::NotPerformed,
                None => self.write_one(atomic, statement).map_or_else(
                    |error| {
                        has_failed = true;
                        Outcome::Failed(Fault::thrown(error))
                    },
                    Outcome::Done,
                ),
            });
        }
        let undone = start.filter(|_| has_failed).inspect(|start| atomic.roll_back_to(start));
        for outcome in &outcomes {
            let outcome = match outcome {
                Outcome::Done(tuple) | Outcome::RolledBack(tuple) => {
                    let tuple = tuple.as_ref().map(Tuple::bytes);
                    if undone.is_some() { Outcome::RolledBack(tuple) } else { Outcome::Done(tuple) }
                }
                Outcome::Failed(fault) => Outcome::Failed(fault.clone()),
                Outcome::NotPerformed => Outcome::NotPerformed,
            };
            outcome.push_to(results);
        }
        Ok(())
    }

    fn write_one(&self, atomic: &mut Atomic, statement: Statement) -> Result<Option<Tuple>> {
        let Statement { bucket, index: name, mut write } = statement;
        if let (Write::Update { index, .. } | Write::Delete { index, .. }, false) =
            (&mut write, name.is_empty())
        {
            *index = atomic.data().space(self.space)?.index_named(name)?;
        }
        let dml = Dml { space: self.space, write };
        if !matches!(dml.write, Write::Update { .. } | Write::Upsert { .. }) {
            return atomic.write(&dml);
        }
        // A tuple that named a bucket of another replica set would be lost to every read by its key.
        let start = atomic.savepoint()?;
        let written = atomic.write(&dml)?;
        let space = atomic.data().space(self.space)?;
        let key = placement::declared_key(atomic.data(), space);
        let leaves = atomic.data().changes_since(&start).any(|change| {
            let Change::Tuple { space: id, old: Some(old), new: Some(new) } = change else {
                return false;
            };
            let differs = |part: &Part| {
                part.compare_in(old.bytes(), part.value_in(new.bytes())) != Some(Ordering::Equal)
            };
            *id == self.space
                && (self.index.bucket_of(space, old) != self.index.bucket_of(space, new)
                    || key.iter().any(differs))
        });
        if leaves {
            atomic.roll_back_to(&start);
            return Err(Code::UNSUPPORTED.error(format!(
                "An update cannot take a tuple out of bucket {bucket}, by its bucket field or its sharding key; insert another tuple"
            )));
        }
        Ok(written)
    }
}

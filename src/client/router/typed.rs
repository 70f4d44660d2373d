//! The router's typed reads and writes, its declarations and its change stream.

use std::ops::Bound;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::catalog::{Refusal, Table};
use super::reads::Window;
use super::writes::Caller;
use super::{Router, arguments_of};
use crate::changes::{Changes, Subscription};
use crate::client::cluster_tail;
use crate::client::definitions::iterator_of;
use crate::client::directory::Directory;
use crate::proto::msgpack::{Encode, NIL, encoded};
use crate::proto::vshard::{self, Fault, Mode, Operator, Values};
use crate::proto::{self, IndexId};
use crate::sharding::query;
use crate::sharding::schema::{Description, Scratch};
use crate::storage::{self, Direction};
use crate::typed::schema::{Existing, Schema};
use crate::typed::{Error, Index, Page, Query, Result, Space, Update, Write, codec};

/// It has the storages' own passwords, and so may do anything.
const USER: &str = "admin";
/// A duplicate that comes back this often is in another index, and not a row that has just been inserted.
const MAX_RACES: usize = 2;

impl From<Refusal> for Error {
    fn from(refusal: Refusal) -> Self {
        Fault::from(refusal).into()
    }
}

/// An error of the caller's own types keeps its kind.
type Attempt<T> = Result<Result<T>, Refusal>;

fn decode<T: DeserializeOwned>(table: &Table, tuple: &[u8]) -> Result<T> {
    codec::decode_row(tuple, &table.space.def.fields)
}

impl Router {
    fn caller(&self, timeout: std::time::Duration) -> Caller<'static> {
        let mode = if self.options.is_for_replicas() { Mode::Read } else { Mode::Write };
        Caller { user: USER, mode, options: self.options }.within(timeout)
    }

    /// This is like [`Client::get`](crate::Client::get). Like the other typed reads, it asks masters, unless this router is
    /// [`preferring_replicas`](Self::preferring_replicas) or [`balancing`](Self::balancing).
    pub async fn get<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
    ) -> Result<Option<T>> {
        let (index, key) = (index.into(), &codec::encode_key(&key)?);
        let (space, name) = (index.space.name, index.name.unwrap_or_default());
        let read = |table: Arc<Table>, left| async move {
            let (by, caller) = (table.index(name)?, self.caller(left));
            let key = &*codec::native_key(key, &by.def.parts);
            by.order.exact(key)?;
            let query = query::by_key(by, proto::Query::EQ, key);
            let found = match table.bucket_for(&query) {
                Some(bucket) if by.def.id == IndexId::PRIMARY => {
                    self.core.get(&table, (bucket, key), caller).await?
                }
                bucket => {
                    let found =
                        self.core.select(&table, (bucket, query), Window::first(1), caller).await?;
                    Values::encoded(found.iter().map(storage::Tuple::bytes))
                }
            };
            Ok((table, found))
        };
        let (table, found) = self.core.with_table(space, self.options.timeout, read).await?;
        found.items().next().map(|tuple| decode(&table, tuple)).transpose()
    }

    /// Gives the rows of all replica sets, in the index's order. It meets each once, even while buckets move. They are not
    /// those of one moment.
    pub async fn select<'a, T: DeserializeOwned>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<Vec<T>> {
        let Query { index, bounds, limit } = query.into();
        let (space, name, bounds) = (index.space.name, index.name.unwrap_or_default(), &bounds?);
        let read = |table: Arc<Table>, left| async move {
            let index = table.index(name)?;
            let Page { span, after } = match bounds.page_of(&table.space.def, index) {
                Ok(page) => page,
                Err(error) => return Ok((table, Err(error))),
            };
            let (iterator, key) = iterator_of(&span);
            let end = match (span.ends()[1], span.direction) {
                (Bound::Unbounded, _) => None,
                (Bound::Included(key), Direction::Forward) => Some((Operator::AtMost, key)),
                (Bound::Excluded(key), Direction::Forward) => Some((Operator::Less, key)),
                (Bound::Included(key), Direction::Backward) => Some((Operator::AtLeast, key)),
                (Bound::Excluded(key), Direction::Backward) => Some((Operator::Greater, key)),
            };
            let end = end.map(|(operator, key)| (operator, key.to_vec().into()));
            let after = after.map(|tuple| tuple.bytes().to_vec().into());
            let query = vshard::Query { end, after, ..query::by_key(index, iterator, key) };
            let read = (table.bucket_for(&query), query);
            let tuples =
                self.core.select(&table, read, Window::first(limit), self.caller(left)).await?;
            Ok((table, Ok(tuples)))
        };
        let (table, tuples) = self.core.with_table(space, self.options.timeout, read).await?;
        tuples?.iter().map(|tuple| decode(&table, tuple.bytes())).collect()
    }

    /// Carries out any write, on the replica set that has the row's key. The row needs no bucket id. Gives the row as it now
    /// is, or the one that was deleted. That is `None` after an upsert, and if an update or a delete found none.
    pub async fn execute<T: DeserializeOwned>(
        &self,
        Write { request, .. }: Write<T>,
    ) -> Result<Option<T>> {
        let (request, name) = (&request, request.index.as_deref().unwrap_or_default());
        let run = |table: Arc<Table>, left| async move {
            let (def, caller) =
                (&table.space.def, Caller { mode: Mode::Write, ..self.caller(left) });
            let bucket_field = table.placement.bucket_field()? as usize;
            let is_partial = |row: &codec::Placed| {
                row.fields
                    .iter()
                    .enumerate()
                    .any(|(at, value)| value.is_none() && at != bucket_field)
            };
            let parts = table.index(name).map_or(&[][..], |index| &index.def.parts);
            let attempt: Attempt<_> = Ok(
                match (request.resolved(def, IndexId::PRIMARY, parts), request.replacement(def)) {
                    (Err(error), _) | (_, Err(error)) => Err(error),
                    (_, Ok(Some(row))) if is_partial(&row) => {
                        Ok(self.replace_some(&table, &row, caller).await?)
                    }
                    (Ok(dml), _) => {
                        Ok(self.write_plainly(&table, (name, dml.write), caller).await?)
                    }
                },
            );
            attempt.map(|tuple| (table.clone(), tuple))
        };
        let (table, tuple) =
            self.core.with_table(&request.space, self.options.timeout, run).await?;
        tuple?.map(|tuple| decode(&table, &tuple)).transpose()
    }

    /// A REPLACE that leaves the fields as they are that its struct lacks: an UPDATE of the others, or else an INSERT.
    async fn replace_some(
        &self,
        table: &Table,
        row: &codec::Placed<'_>,
        caller: Caller<'_>,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let (tuple, primary, mut key) = (row.over(None), table.space.primary()?, Vec::new());
        primary.order.put_key_of(&tuple, &mut key);
        let bucket_field = table.placement.bucket_field()?;
        let known =
            (0u32..).zip(&row.fields).filter_map(|(at, value)| Some((at, value.as_deref()?)));
        let known: Vec<_> = known.filter(|(at, _)| *at != bucket_field).collect();
        let list = encoded(|out| {
            known.iter().fold(out.array(known.len()), |out, (at, value)| {
                out.array(3).str("=").uint(*at).raw(value)
            })
        });
        // A null key is for a sequence to fill in.
        let (is_whole, operations) =
            (primary.order.exact(&key).is_ok(), proto::Operations { list, index_base: 0 });
        let update = proto::Write::Update { index: IndexId::PRIMARY, key: key.into(), operations };
        let insert = proto::Write::Insert { tuple: tuple.into() };
        for races in 0.. {
            if is_whole
                && let Some(tuple) = self.write_plainly(table, ("", update.clone()), caller).await?
            {
                return Ok(Some(tuple));
            }
            match self.write_plainly(table, ("", insert.clone()), caller).await {
                Err(Refusal::Fault(fault))
                    if fault.to_error().code == proto::Code::TUPLE_FOUND
                        && is_whole
                        && races < MAX_RACES => {}
                outcome => return outcome,
            }
        }
        unreachable!("the races are limited")
    }

    /// Adds a row, and gives it with any generated key. This and the next four are short for [`execute`](Self::execute).
    pub async fn insert<T: Serialize + DeserializeOwned>(
        &self,
        space: Space<'_, T>,
        row: &T,
    ) -> Result<Option<T>> {
        self.execute(Write::insert(space, row)).await
    }

    /// Adds a row, or puts it in the place of the one with its key.
    pub async fn replace<T: Serialize + DeserializeOwned>(
        &self,
        space: Space<'_, T>,
        row: &T,
    ) -> Result<Option<T>> {
        self.execute(Write::replace(space, row)).await
    }

    /// Changes the row with this key, if there is one.
    pub async fn update<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
        update: Update,
    ) -> Result<Option<T>> {
        self.execute(Write::update(index, key, update)).await
    }

    /// Adds a row, or changes the one with its key.
    pub async fn upsert<T: Serialize + DeserializeOwned>(
        &self,
        space: Space<'_, T>,
        row: &T,
        update: Update,
    ) -> Result<()> {
        self.execute(Write::upsert(space, row, update)).await.map(drop)
    }

    /// Removes the row with this key, if there is one.
    pub async fn delete<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
    ) -> Result<Option<T>> {
        self.execute(Write::delete(index, key)).await
    }

    /// Calls a function of `crud`, such as `"count"` or `"insert_many"`, with a Rust tuple of its arguments. Gives its
    /// result, or its first error. After that of a batch, the other rows may have been written.
    pub async fn crud<R: DeserializeOwned>(
        &self,
        function: &str,
        arguments: impl Serialize,
    ) -> Result<R> {
        let (function, arguments) = (format!("crud.{function}"), Values(arguments_of(&arguments)?));
        let answer = self.answer_crud(&function, &arguments, (USER, self.options)).await?;
        match answer.problems.into_iter().next() {
            Some(problem) => Err(problem.into()),
            None => codec::decode_value(answer.value.as_deref().unwrap_or(NIL)),
        }
    }

    /// This is like [`Handle::declare`](crate::Handle::declare), for every replica set. Each space is
    /// [sharded](crate::schema::SpaceSchema::shard_by), by its primary key unless it says otherwise.
    pub async fn declare(&self, schema: &Schema) -> Result<()> {
        let index = self.core.cluster.load().config.shard_index.name().to_owned();
        let failure = std::sync::OnceLock::new();
        let plan = |cluster: &Description| -> Result<_> {
            let mut scratch = Scratch::new()?;
            scratch.follow(cluster)?;
            let tuples = |id| {
                scratch
                    .database()
                    .space(id)
                    .into_iter()
                    .flat_map(storage::Space::tuples)
                    .cloned()
                    .collect()
            };
            let mut existing = Existing::new(USER, None, Existing::SPACES.map(tuples))?;
            existing.sharding_keys().inspect(|keys| existing.add(*keys, tuples(*keys)));
            existing.shard_index = Some(index.clone());
            Ok(scratch.try_out(&schema.plan(&existing)?)?)
        };
        let edits = |cluster: &Description| {
            plan(cluster).map_err(|error| failure.get_or_init(|| error).clone().into_wire())
        };
        let changed = self.core.change_schema(edits).await;
        failure.into_inner().map_or(changed.map_err(|error| Fault::from(error).into()), Err)
    }

    /// One change stream for the whole cluster. The changes of each key are in order, and a bucket's move is no change. Its
    /// positions stay good across failovers and growth.
    pub async fn changes(&self, subscription: Subscription) -> Result<Changes> {
        cluster_tail::open(Directory::Own(self.clone()), subscription, self.options.timeout).await
    }
}

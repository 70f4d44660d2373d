//! Reading and writing in one step that nothing comes between.

use std::any::Any;
use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::schema::{Existing, Postponed, Schema, by_position};
use super::{
    Error, ErrorKind, Index, Query, Result, Space, Tuple, Update, Write, WriteRequest, Written,
    codec, write_methods,
};
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::{self, Dml, SpaceId};
use crate::storage::schema::system;
use crate::storage::{Atomic, Database};

/// What the closure of a [transaction](crate::Handle::transaction) or a
/// [procedure](crate::Builder::procedure) reads and writes through.
///
/// It sees its own writes. They all happen if the closure returns `Ok`, and none does if it returns an
/// error or panics. A single write that fails changes nothing, so the closure may go on after it.
///
/// The closure runs on the node's one writing thread, so nothing can conflict with it. In return it must
/// be brief, and must not wait for anything: all other writes and all clients wait for it.
pub struct Transaction<'a>(
    pub(crate) Atomic<'a>,
    /// Only a migration has this.
    pub(crate) Option<Box<Postponed>>,
);

impl<'a> Transaction<'a> {
    pub(crate) fn new(atomic: Atomic<'a>) -> Self {
        Self(atomic, None)
    }
}

impl Transaction<'_> {
    /// This is like [`View::get`](crate::View::get).
    pub fn get<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
    ) -> Result<Option<T>> {
        let index = index.into();
        index.get_in(self.0.readable(index.space.name)?, &key)
    }

    /// This is like [`View::select`](crate::View::select).
    pub fn select<'a, T: DeserializeOwned>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<Vec<T>> {
        let query = query.into();
        query.select_in(self.0.readable(query.index.space.name)?)
    }

    /// This is like [`View::count`](crate::View::count).
    pub fn count<'a, T>(&self, query: impl Into<Query<'a, T>>) -> Result<usize> {
        let query = query.into();
        query.count_in(self.0.readable(query.index.space.name)?)
    }

    write_methods!(self: &mut Self, ());

    /// Carries out any write.
    pub fn write<T>(&mut self, Write { request, .. }: Write<T>) -> Result<Written<T, ()>> {
        Ok(Written::new(self.execute(&request)?, ()))
    }

    pub(crate) fn execute(&mut self, request: &WriteRequest) -> Result<Option<Tuple>> {
        let space = self.0.space(&request.space)?;
        let future = self.1.as_ref().and_then(|postponed| postponed.def_of(space.def.id));
        let def = future.unwrap_or(&space.def).clone();
        let index = &space.index_called(request.index.as_deref())?.def;
        let mut dml = request.resolved(&def, index.id, &index.parts)?;
        if let Some(future) = future
            && let proto::Write::Update { operations, .. } | proto::Write::Upsert { operations, .. } =
                &mut dml.write
        {
            operations.list = by_position(&operations.list, &space.def, future).into();
        }
        if let proto::Write::Replace { tuple } = &mut dml.write
            && let Some(row) = request.replacement(&def)?.filter(codec::Placed::may_lack_fields)
            && let Some(old) = space.find_like(tuple)
        {
            *tuple = row.over(Some(old.bytes())).into();
        }
        Ok(self.0.write(&dml)?.map(|tuple| Tuple::stored(tuple, Some(&def))))
    }

    /// Removes every row of a space.
    pub fn truncate(&mut self, space: impl AsRef<str>) -> Result<()> {
        self.carry_out([Database::truncation(self.0.space(space.as_ref())?.def.id)])
    }

    /// This is like [`Handle::declare`](crate::Handle::declare). Since Tarantool replicas ask it, a space that has rows
    /// can be altered only by a transaction's first write.
    ///
    /// A [migration](crate::Handle::once) can declare at any point. Its writes can use the new fields at once, and
    /// its rows must fit the declaration when it ends. It can read through a new index only if that was its first write.
    /// It also makes an optional field required, and a space synchronous or asynchronous.
    pub fn declare(&mut self, schema: &Schema) -> Result<()> {
        match self.1 {
            Some(_) => self.declare_in_migration(schema),
            None => self.carry_out(schema.plan(&self.existing()?)?),
        }
    }

    /// Removes a secondary index, if it exists.
    pub fn drop_index<T>(&mut self, index: Index<T>) -> Result<()> {
        let space = self.0.space(index.space.name)?;
        let name = index.name.ok_or_else(|| {
            Error::new(
                ErrorKind::Invalid,
                "a primary index goes only with its space; use drop_space",
            )
        })?;
        if let Some(postponed) = &mut self.1 {
            postponed.forget(index.space.name, Some(name));
        }
        let id = space.index_named(name).ok().filter(|id| id.0 > 0);
        let key = |id: proto::IndexId| encoded(|out| out.array(2).uint(space.def.id.0).uint(id.0));
        self.carry_out(id.map(|id| Dml::delete(system::INDEX, key(id))))
    }

    /// Removes a space with its rows, indexes, grants and generated sequence, if it exists.
    pub fn drop_space(&mut self, space: impl AsRef<str>) -> Result<()> {
        if let Some(postponed) = &mut self.1 {
            postponed.forget(space.as_ref(), None);
        }
        self.carry_out(self.existing()?.removal_of(space.as_ref())?)
    }

    /// The name of the user whose rights it has. For the host's own transactions, that is `admin`.
    pub fn user(&self) -> &str {
        self.0.user_name()
    }

    pub(crate) fn carry_out<'a>(
        &mut self,
        writes: impl IntoIterator<Item = Dml<'a>>,
    ) -> Result<()> {
        writes.into_iter().try_for_each(|dml| Ok(self.0.write(&dml).map(drop)?))
    }

    pub(crate) fn existing(&self) -> Result<Existing> {
        let tuples = |space: SpaceId| self.0.system_tuples(space).cloned().collect();
        let mut existing =
            Existing::new(self.user(), self.0.id_among_masters(), Existing::SPACES.map(tuples))?;
        existing.sharding_keys().inspect(|keys| existing.add(*keys, tuples(*keys)));
        Ok(existing)
    }
}

impl fmt::Debug for Transaction<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Transaction").field("user", &self.user()).finish_non_exhaustive()
    }
}

pub type Work<R> = Box<dyn FnOnce(&mut Transaction) -> Result<R> + Send>;

/// A procedure turns the array of a CALL's arguments into its encoded result.
pub type Procedure = Arc<dyn Fn(&mut Transaction, &[u8]) -> Result<Vec<u8>> + Send + Sync>;

pub fn procedure<A: DeserializeOwned, R: Serialize>(
    body: impl Fn(&mut Transaction, A) -> Result<R> + Send + Sync + 'static,
) -> Procedure {
    Arc::new(move |transaction, arguments| {
        let arguments =
            codec::decode_row(arguments, &[]).map_err(|error| error.within("wrong arguments"))?;
        codec::encode_value(&body(transaction, arguments)?)
    })
}

impl Error {
    pub(crate) fn panicked(what: impl fmt::Display, panic: &(dyn Any + Send)) -> Self {
        let text = panic
            .downcast_ref::<String>()
            .map(String::as_str)
            .or(panic.downcast_ref::<&str>().copied());
        Self::new(
            ErrorKind::Panicked,
            format!("{what} panicked, and was undone: {}", text.unwrap_or("no message")),
        )
    }
}

//! Reading typed rows from memory.

use std::fmt;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Index, Page, Position, Query, Result, Tuple, codec};
use crate::storage::{self, Committed};

/// The committed data of a node as it was at one moment, between two transactions.
///
/// Reading it takes no lock and sends no message, and no writer waits for it. It can be cloned, kept and
/// moved to any thread, and outlives its node. While it is kept, so are the rows that have been replaced
/// or deleted since, so take a new one for each piece of work.
#[derive(Clone)]
pub struct View(pub(crate) Arc<Committed>);

impl View {
    /// The row with this key, which has every part of a unique index.
    #[inline]
    pub fn get<'a, T: DeserializeOwned>(
        &self,
        index: impl Into<Index<'a, T>>,
        key: impl Serialize,
    ) -> Result<Option<T>> {
        let index = index.into();
        index.get_in(self.0.space(index.space.name)?, &key)
    }

    /// The rows that `query` asks for.
    pub fn select<'a, T: DeserializeOwned>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<Vec<T>> {
        let query = query.into();
        query.select_in(self.0.space(query.index.space.name)?)
    }

    /// This is like [`select`](Self::select), but decodes each row only when it is asked for.
    pub fn iter<'a, T: DeserializeOwned>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<impl Iterator<Item = Result<T>>> {
        let query = query.into();
        let space = self.0.space(query.index.space.name)?;
        Ok(query.tuples_in(space)?.map(|tuple| codec::decode_row(tuple.bytes(), &space.def.fields)))
    }

    /// This is like [`iter`](Self::iter), but gives the rows as they are stored.
    pub fn tuples<'a, T>(
        &self,
        query: impl Into<Query<'a, T>>,
    ) -> Result<impl Iterator<Item = Tuple>> {
        let query = query.into();
        let space = self.0.space(query.index.space.name)?;
        Ok(query.tuples_in(space)?.map(|tuple| Tuple::stored(tuple.clone(), Some(&space.def))))
    }

    /// How many rows `query` asks for. For a whole space or index this takes no time.
    pub fn count<'a, T>(&self, query: impl Into<Query<'a, T>>) -> Result<usize> {
        let query = query.into();
        query.count_in(self.0.space(query.index.space.name)?)
    }

    /// The moment that it shows.
    pub fn position(&self) -> Position {
        Position::new(self.0.replicaset(), &self.0.vclock)
    }
}

impl fmt::Debug for View {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("View").field(&self.position()).finish()
    }
}

impl<T> Index<'_, T> {
    #[inline]
    pub(crate) fn get_in(self, space: &storage::Space, key: &impl Serialize) -> Result<Option<T>>
    where
        T: DeserializeOwned,
    {
        let (index, key) = (space.index_called(self.name)?, codec::encode_key(key)?);
        index
            .get_cold(&index.order.exact(&codec::native_key(&key, &index.def.parts))?)
            .map(|tuple| codec::decode_row(tuple.bytes(), &space.def.fields))
            .transpose()
    }
}

impl<T> Query<'_, T> {
    fn tuples_in<'s>(
        &self,
        space: &'s storage::Space,
    ) -> Result<impl Iterator<Item = &'s storage::Tuple> + use<'s, T>> {
        let (index, Page { span, after }) = self.page_in(space)?;
        Ok(index.within_after(&span, after.as_ref())?.take(self.limit))
    }

    fn page_in<'s>(&self, space: &'s storage::Space) -> Result<(&'s storage::Index, Page)> {
        let bounds = self.bounds.as_ref().map_err(Clone::clone)?;
        let index = space.index_called(self.index.name)?;
        Ok((index, bounds.page_of(&space.def, index)?))
    }

    pub(super) fn select_in(&self, space: &storage::Space) -> Result<Vec<T>>
    where
        T: DeserializeOwned,
    {
        self.tuples_in(space)?
            .map(|tuple| codec::decode_row(tuple.bytes(), &space.def.fields))
            .collect()
    }

    pub(super) fn count_in(&self, space: &storage::Space) -> Result<usize> {
        let (index, Page { span, after }) = self.page_in(space)?;
        if span.is_whole() && after.is_none() {
            return Ok(index.entries.len().min(self.limit));
        }
        Ok(index.within_after(&span, after.as_ref())?.take(self.limit).count())
    }
}

//! SELECT, INSERT and the other plain requests, for a client that takes the router for a node with all the tuples.

use std::sync::Arc;

use super::Router;
use super::calls::Options;
use super::catalog::{Refusal, Table};
use super::reads::{PAGE, Window};
use super::writes::{Caller, Item};
use crate::proto::msgpack::{self, Encode, encoded};
use crate::proto::vshard::Hash;
use crate::proto::vshard::{BucketId, Fault, Mode, Query, Values};
use crate::proto::{self, After, Code, Error, Result, Select, Shape, Write};
use crate::sharding::query;
use crate::storage::schema::IndexKind;
use crate::storage::{Index, Tuple};

impl Table {
    pub(super) fn index(&self, name: &str) -> Result<&Index> {
        if name.is_empty() { self.space.primary() } else { query::index_named(&self.space, name) }
    }

    /// The one bucket that can have tuples for `query`, if its key tells.
    pub(super) fn bucket_for(&self, query: &Query) -> Option<BucketId> {
        let index =
            self.index(&query.index).ok().filter(|_| query.iterator <= proto::Query::REQ)?;
        // Keys that an index takes for equal may have different buckets.
        let is_exact = index.def.parts.iter().all(|part| part.collation.is_none())
            && msgpack::items(&query.key).all(Hash::is_sole_form);
        self.placement.bucket_field().ok().filter(|_| is_exact)?;
        self.placement.bucket_by_key(&index.def.parts, &query.key).ok()?
    }

    /// A tuple that names another bucket could not be found by its key, which could then be taken twice.
    fn check_bucket_in(&self, tuple: &[u8]) -> Result<(), Refusal> {
        let (placement, Some(named)) = (&self.placement, self.placement.bucket_named_in(tuple)?)
        else {
            return Ok(());
        };
        match placement.bucket_of_tuple(tuple) {
            Ok(own) if own != named => Err(Refusal::Unfit(format!(
                "The tuple names bucket {named} in field {}, but its key is in bucket {own}; leave that field null",
                placement.bucket_field()? + 1
            ))),
            _ => Ok(()),
        }
    }
}

fn to_wire(refusal: Refusal) -> Error {
    Fault::from(refusal).to_client_error()
}

impl Router {
    /// Its reads go to masters, so that they show the caller's own writes.
    fn plain_caller<'a>(&self, user: &'a str) -> Caller<'a> {
        Caller { user, mode: Mode::Write, options: Options::within(self.options.timeout) }
    }

    pub(crate) async fn serve_select(
        &self,
        user: &str,
        (space, index): (&str, &str),
        select: &Select<'_>,
    ) -> Result<Values> {
        let unsupported = |what: &str| Error::unsupported(format_args!("{what} through a router"));
        let after = match (select.after.as_deref(), select.fetches_position) {
            (None, false) => None,
            (Some(After::Tuple(tuple)), false) => Some(tuple),
            _ => return Err(unsupported("paging by position, rather than after a tuple,")),
        };
        let iterator = u8::try_from(select.iterator).ok().filter(|it| *it <= proto::Query::GT);
        let iterator = iterator.ok_or_else(|| unsupported("this iterator"))?;
        let read = |table: Arc<Table>, left| async move {
            let (index, caller) = (table.index(index)?, self.plain_caller(user).within(left));
            let key = match select.shape {
                Shape::Unique => index.order.exact(&select.key),
                _ => index.order.prefix(&select.key),
            };
            let is_one = index.order.names_one(&key?) && index.def.id.0 == 0;
            let is_whole = iterator == proto::Query::ALL && index.def.kind == IndexKind::Hash;
            let key = if is_whole { msgpack::EMPTY_ARRAY } else { &select.key };
            let query = Query {
                after: after.map(|it| it.clone().into()),
                ..query::by_key(index, iterator, key)
            };
            let (bucket, offset, limit) =
                (table.bucket_for(&query), select.offset as usize, select.limit as usize);
            let is_get = is_one && offset == 0 && limit > 0 && after.is_none();
            let tuples = match (select.shape, bucket) {
                (Shape::Size, _) => return Err(unsupported("bsize").into()),
                (Shape::Count, _) => {
                    let count = self.core.count(&table, (bucket, &query), caller).await?;
                    return Ok(Values::of(&[count
                        .saturating_sub(select.offset)
                        .min(select.limit)]));
                }
                (_, Some(bucket)) if is_get => self.core.get(&table, (bucket, key), caller).await?,
                _ => {
                    let window = Window { offset, limit, page: PAGE };
                    let tuples = self.core.select(&table, (bucket, query), window, caller).await?;
                    Values::encoded(tuples.iter().map(Tuple::bytes))
                }
            };
            Ok(match select.shape {
                Shape::List => Values(encoded(|out| out.array(1).raw(&tuples.0))),
                _ => tuples,
            })
        };
        self.core.with_table(space, self.options.timeout, read).await.map_err(to_wire)
    }

    pub(crate) async fn serve_write(
        &self,
        user: &str,
        (space, index): (&str, &str),
        write: &Write<'_>,
    ) -> Result<Values> {
        let run = |table: Arc<Table>, left| async move {
            self.write_plainly(&table, (index, write.clone()), self.plain_caller(user).within(left))
                .await
        };
        let tuple =
            self.core.with_table(space, self.options.timeout, run).await.map_err(to_wire)?;
        Ok(Values::encoded(tuple.as_deref()))
    }

    pub(super) async fn write_plainly(
        &self,
        table: &Table,
        (index, write): (&str, Write<'_>),
        caller: Caller<'_>,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        table.placement.bucket_field()?;
        let bucket = match &write {
            Write::Update { key, .. } | Write::Delete { key, .. } => {
                let by = table.index(index)?;
                by.order.exact(key)?;
                let query = query::by_key(by, proto::Query::EQ, key);
                match table.bucket_for(&query) {
                    None => match &self
                        .core
                        .select(table, (None, query), Window::first(2), caller)
                        .await?[..]
                    {
                        [] => return Ok(None),
                        [found] => table.placement.bucket_named_in(found.bytes())?,
                        _ => {
                            let text = "Several replica sets have a tuple with this key, which is unique only within each; use the primary key";
                            return Err(Code::MORE_THAN_ONE_TUPLE.error(text).into());
                        }
                    },
                    known => known,
                }
            }
            write => {
                table.check_bucket_in(write.offered_tuple().unwrap_or_default()).map(|()| None)?
            }
        };
        self.core.write_row(table, Item { write, index, bucket }, caller).await
    }
}

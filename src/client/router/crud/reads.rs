//! `get`, `select`, `count`, `len`, `min` and `max`.

use std::sync::Arc;

use super::super::catalog::{Refusal, Table};
use super::super::reads::{PAGE, Window};
use super::super::writes::Caller;
use super::arguments::{Call, as_array, as_list};
use super::results::{Answer, Problem, Projection};
use crate::proto::msgpack::{self, EMPTY_ARRAY, NIL, Preview, Reader, Token};
use crate::proto::vshard::{BucketId, Condition, Hash, Mode, Operator, Query, Values};
use crate::proto::{self, IndexId, Result};
use crate::sharding::query;
use crate::storage::{Part, Tuple};

impl Table {
    /// The one bucket that can have tuples which meet these conditions, if they tell.
    fn bucket_meeting(&self, conditions: &[Condition]) -> Option<BucketId> {
        let value = |wanted: &Part| {
            let mut equalities = conditions.iter().filter(|it| it.operator == Operator::Equal);
            equalities.find_map(|Condition { operand, values, .. }| {
                let is_it = |part: &Part| {
                    (part.field, &part.path, &part.collation) == (wanted.field, &wanted.path, &None)
                };
                let position =
                    query::parts_of(&self.space, operand).ok()?.iter().position(is_it)?;
                // The text of a UUID, or a number in another form, may hash as the stored value does not.
                let is_exact = |value: &&[u8]| {
                    Reader::new(value).token().is_ok_and(|it| wanted.kind.accepts(&it))
                };
                msgpack::items(values)
                    .nth(position)
                    .filter(|_| wanted.collation.is_none())
                    .filter(is_exact)
                    .filter(|value| Hash::is_sole_form(value))
            })
        };
        self.placement.bucket_field().ok()?;
        self.placement.bucket_by(value).ok()?
    }

    /// A row must have the key of `query`, or the caller could not go on after it.
    fn with_key_fields(&self, Projection(wanted): Projection, query: &Query) -> Result<Projection> {
        let parts =
            [self.index(&query.index)?, self.space.primary()?].map(|index| &index.def.parts);
        Ok(Projection(wanted.map(|mut positions| {
            for field in parts.into_iter().flatten().map(|part| part.field as usize) {
                positions.extend((!positions.contains(&field)).then_some(field));
            }
            positions
        })))
    }
}

/// Puts the fields of a row back where the tuple had them.
fn unprojected(row: &[u8], Projection(positions): &Projection) -> Vec<u8> {
    let Some(positions) = positions else { return row.into() };
    let mut fields = vec![NIL; positions.iter().max().map_or(0, |last| last + 1)];
    positions.iter().zip(msgpack::items(row)).for_each(|(at, value)| fields[*at] = value);
    Values::encoded(fields).0
}

impl Call<'_> {
    pub async fn get(&self) -> Result<Answer> {
        let key = &as_array(self.arguments.raw(1));
        let run = |table: Arc<Table>, caller| async move {
            let projection = Projection::new(&table, self.options.fields.as_deref())?;
            let bucket = self.bucket()?.map_or_else(|| table.placement.bucket_of_key(key), Ok)?;
            let found = self.router.core.get(&table, (bucket, key), caller).await?;
            Ok(Some(projection.rows(&table, found.items())))
        };
        Ok(Answer::single(
            self.with_table(run).await?.map_err(|refusal| Problem::of("GetError", "get", refusal)),
        ))
    }

    /// `verb` is what the function does.
    fn plan(
        &self,
        table: &Table,
        conditions: &[Condition],
        verb: &str,
    ) -> Result<(Option<BucketId>, Query), Refusal> {
        let space = &table.space;
        let unplanned =
            |problem: String| Refusal::Unfit(format!("Failed to plan {verb}: {problem}"));
        if space.indexes().is_empty() {
            let name = &space.def.name;
            return Err(unplanned(format!(
                "NoIndexesError: Space {name:?} has no indexes, space should have primary index"
            )));
        }
        for Condition { operand, .. } in conditions {
            query::parts_of(space, operand).map_err(|error| unplanned(error.message.into()))?;
        }
        let is_reversed = self.options.first.is_some_and(|first| first < 0);
        let query = query::plan(space, conditions.to_vec(), is_reversed).ok_or_else(|| {
            unplanned("IndexTypeError: An index that matches specified conditions was not found: At least one of condition indexes or primary index should be of type TREE".into())
        })?;
        let bucket = self.bucket()?.or_else(|| table.bucket_meeting(conditions));
        Ok((bucket.filter(|_| !self.options.force_map_call), query))
    }

    pub async fn select(&self) -> Result<Answer> {
        const CLASS: &str = "SelectError";
        let options = &self.options;
        let after = options
            .after
            .map(|row| as_list(row).ok_or_else(|| self.wrong(2, "options whose 'after' is a row")));
        let (after, is_reversed) =
            (&after.transpose()?, options.first.is_some_and(|first| first < 0));
        let conditions = match self.conditions()? {
            _ if is_reversed && after.is_none() => {
                Err("Negative first should be specified only with after option".into())
            }
            _ if options.batch_size.is_some_and(|size| size < 1) => {
                Err("batch_size should be > 0".into())
            }
            conditions => conditions,
        };
        let conditions = &match conditions {
            Ok(conditions) => conditions,
            Err(text) => return Ok(Answer::single(Err(Problem::new(CLASS, text)))),
        };
        let window = Window {
            page: options.batch_size.map_or(PAGE, |size| size as usize),
            ..Window::first(options.first.map_or(usize::MAX, |first| first.unsigned_abs() as usize))
        };
        let run = |table: Arc<Table>, caller| async move {
            let (bucket, mut query) = self.plan(&table, conditions, "select")?;
            let projection = table
                .with_key_fields(Projection::new(&table, options.fields.as_deref())?, &query)?;
            query.after = after.as_ref().map(|row| unprojected(row, &projection).into());
            let mut tuples =
                self.router.core.select(&table, (bucket, query), window, caller).await?;
            if is_reversed {
                tuples.reverse();
            }
            Ok(Some(projection.rows(&table, tuples.iter().map(Tuple::bytes))))
        };
        Ok(Answer::single(
            self.with_table(run).await?.map_err(|refusal| Problem::of(CLASS, "select", refusal)),
        ))
    }

    pub async fn count(&self) -> Result<Answer> {
        const CLASS: &str = "CountError";
        let conditions = &match self.conditions()? {
            Ok(conditions) => conditions,
            Err(text) => return Ok(Answer::single(Err(Problem::new(CLASS, text)))),
        };
        let run = |table: Arc<Table>, caller| async move {
            let (bucket, query) = self.plan(&table, conditions, "count")?;
            Ok(Some(msgpack::serialize(
                &self.router.core.count(&table, (bucket, &query), caller).await?,
            )))
        };
        Ok(Answer::single(
            self.with_table(run).await?.map_err(|refusal| Problem::of(CLASS, "count", refusal)),
        ))
    }

    pub async fn len(&self) -> Result<Answer> {
        let run = |table: Arc<Table>, caller| async move {
            let query = query::by_key(table.space.primary()?, proto::Query::ALL, EMPTY_ARRAY);
            let caller = Caller { mode: self.options.mode.unwrap_or(Mode::Write), ..caller };
            Ok(msgpack::serialize(&self.router.core.count(&table, (None, &query), caller).await?))
        };
        Ok(Answer::alone_unless(
            self.with_table(run).await?.map_err(|refusal| Problem::of("LenError", "len", refusal)),
        ))
    }

    pub async fn border(&self, is_max: bool) -> Result<Answer> {
        let named = self.arguments.raw(1);
        let run = |table: Arc<Table>, caller| async move {
            let index = match Reader::new(named).token() {
                Ok(Token::Nil) => table.space.primary().ok(),
                Ok(Token::Uint(id)) => {
                    id.try_into().ok().and_then(|id| table.space.index(IndexId(id)).ok())
                }
                _ => Reader::new(named)
                    .text()
                    .ok()
                    .and_then(|name| table.space.index_called(Some(name)).ok()),
            };
            let index = index.ok_or_else(|| {
                Refusal::Unfit(format!(
                    "Index {} of space {:?} doesn't exist",
                    Preview(named),
                    table.space.def.name
                ))
            })?;
            let query = query::by_key(
                index,
                if is_max { proto::Query::LE } else { proto::Query::GE },
                EMPTY_ARRAY,
            );
            let projection = Projection::new(&table, self.options.fields.as_deref())?;
            let tuples =
                self.router.core.select(&table, (None, query), Window::first(1), caller).await?;
            Ok(Some(projection.rows(&table, tuples.iter().map(Tuple::bytes))))
        };
        let verb = if is_max { "get max" } else { "get min" };
        Ok(Answer::single(
            self.with_table(run)
                .await?
                .map_err(|refusal| Problem::of("BorderError", verb, refusal)),
        ))
    }
}

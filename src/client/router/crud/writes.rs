//! `insert`, `replace`, `upsert`, `update`, `delete` and `truncate`.

use std::sync::Arc;

use super::super::catalog::{Refusal, Table};
use super::super::writes::{Caller, Item, Report};
use super::arguments::{Call, as_array, as_list};
use super::results::{Answer, Form, Problem, Projection};
use crate::proto::msgpack::{self, Encoded, NIL, Preview, Reader, TRUE, Token};
use crate::proto::vshard::{Fault, Mode, Outcome, Values};
use crate::proto::{IndexId, Operations, Result, Write};
use crate::sharding::schema::Edit;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Verb {
    Insert,
    Replace,
    Upsert,
}

impl Verb {
    pub const ALL: [Self; 3] = [Self::Insert, Self::Replace, Self::Upsert];

    pub fn name(self) -> &'static str {
        ["insert", "replace", "upsert"][self as usize]
    }

    fn class(self) -> &'static str {
        ["InsertError", "ReplaceError", "UpsertError"][self as usize]
    }

    fn class_of_batch(self) -> &'static str {
        ["InsertManyError", "ReplaceManyError", "UpsertManyError"][self as usize]
    }

    fn of<'a>(self, tuple: Encoded<'a>, operations: Encoded<'a>) -> Item<'a> {
        let write = match self {
            Self::Insert => Write::Insert { tuple },
            Self::Replace => Write::Replace { tuple },
            Self::Upsert => Write::Upsert { tuple, operations: counting_from_one(operations) },
        };
        Item { write, index: "", bucket: None }
    }
}

fn counting_from_one(list: Encoded) -> Operations {
    Operations { list, index_base: 1 }
}

/// crud needs the space for an object's fields first, and so has other words for a missing one.
fn for_objects(refusal: Refusal, is_object: bool) -> Refusal {
    match refusal {
        Refusal::NoSuchSpace(name) if is_object => Refusal::Unfit(format!(
            "Failed to flatten object: FlattenError: Failed to get space format: GetSpaceFormatError: Space {name:?} doesn't exist"
        )),
        refusal => refusal,
    }
}

impl Call<'_> {
    /// Gives the tuple for a row, which is an object or a tuple already.
    fn tuple_of<'r>(
        &self,
        table: &Table,
        row: &'r [u8],
        is_object: bool,
    ) -> Result<Encoded<'r>, Refusal> {
        let unfit = |problem: String| {
            Refusal::Unfit(format!(
                "Failed to flatten object: FlattenError: Object is specified in bad format: FlattenError: {problem}"
            ))
        };
        if !is_object {
            return as_list(row)
                .ok_or_else(|| Refusal::Unfit(format!("{} is not a tuple", Preview(row))));
        }
        if !matches!(Reader::new(row).token(), Ok(Token::Map(_) | Token::Array(0))) {
            return Err(unfit(format!("{} is not a map", Preview(row))));
        }
        let format = &table.space.def.fields;
        let mut fields = vec![NIL; format.len()];
        for (name, value) in msgpack::pairs(row) {
            let position = Reader::new(name).text().ok().and_then(|name| table.position_of(name));
            fields[position
                .ok_or_else(|| unfit(format!("Unknown field {} is specified", Preview(name))))?] =
                value;
        }
        let filled = [table.placement.bucket_field().ok(), table.generated];
        let is_missing = |at: &usize| {
            let def = &format[*at];
            fields[*at] == NIL
                && !def.is_nullable
                && def.default.is_none()
                && !filled.contains(&Some(*at as u32))
        };
        match (0..format.len()).find(is_missing).filter(|_| !self.options.skips_nullability_check) {
            Some(at) => Err(unfit(format!(
                "Field {:?} isn't nullable (set skip_nullability_check_on_flatten option to true to skip check)",
                format[at].name
            ))),
            None => Ok(Values::encoded(fields).0.into()),
        }
    }

    async fn write_item(
        &self,
        table: &Table,
        item: Item<'_>,
        caller: Caller<'_>,
    ) -> Result<Option<Vec<u8>>, Refusal> {
        let projection = Projection::new(table, self.options.fields.as_deref())?;
        let (item, caller) =
            (Item { bucket: self.bucket()?, ..item }, Caller { mode: Mode::Write, ..caller });
        let tuple = self.router.core.write_row(table, item, caller).await?;
        Ok((!self.options.noreturn).then(|| projection.rows(table, tuple.as_deref())))
    }

    pub async fn write(&self, verb: Verb, is_object: bool) -> Result<Answer> {
        let operations = &if verb == Verb::Upsert { self.list(2)? } else { Encoded::default() };
        let run = |table: Arc<Table>, caller| async move {
            let tuple = self.tuple_of(&table, self.arguments.raw(1), is_object)?;
            self.write_item(&table, verb.of(tuple, operations.clone()), caller).await
        };
        let written =
            self.with_table(run).await?.map_err(|refusal| for_objects(refusal, is_object));
        Ok(Answer::single(
            written.map_err(|refusal| Problem::of(verb.class(), verb.name(), refusal)),
        ))
    }

    /// It is `update`, or else `delete`.
    pub async fn change(&self, is_update: bool) -> Result<Answer> {
        let (index, key) = (IndexId::PRIMARY, as_array(self.arguments.raw(1)));
        let (write, class, verb) = &match is_update {
            true => (
                Write::Update { index, key, operations: counting_from_one(self.list(2)?) },
                "UpdateError",
                "update",
            ),
            false => (Write::Delete { index, key }, "DeleteError", "delete"),
        };
        let run = |table: Arc<Table>, caller| async move {
            self.write_item(&table, Item { write: write.clone(), index: "", bucket: None }, caller)
                .await
        };
        Ok(Answer::single(
            self.with_table(run).await?.map_err(|refusal| Problem::of(class, verb, refusal)),
        ))
    }

    pub async fn write_many(&self, verb: Verb, is_object: bool) -> Result<Answer> {
        let (class, rows) = (verb.class_of_batch(), &self.list(1)?);
        let failed = |problem| Answer { value: None, problems: vec![problem], form: Form::Batch };
        if msgpack::items(rows).next().is_none() {
            let kind = if is_object { "object" } else { "tuple" };
            return Ok(failed(Problem::new(class, format!("At least one {kind} expected"))));
        }
        let run = |table: Arc<Table>, caller| async move {
            let projection = Projection::new(&table, self.options.fields.as_deref())?;
            let (mut items, mut unfit) = (Vec::new(), Vec::new());
            for entry in msgpack::items(rows) {
                match self.item_of(&table, entry, verb, is_object) {
                    Ok(item) => items.push(item),
                    Err((refusal, row)) => {
                        unfit.push(Problem::of(class, verb.name(), refusal).about(Some(row)))
                    }
                }
                if self.options.on_error.stops && !unfit.is_empty() {
                    return Ok(Answer { value: None, problems: unfit, form: Form::Batch });
                }
            }
            let (core, caller) = (&self.router.core, Caller { mode: Mode::Write, ..caller });
            let reports =
                core.write_rows(&table, &mut items, self.options.on_error, caller).await?;
            let mut answer = self.batch_answer(&table, &projection, &items, &reports);
            answer.problems.extend(unfit);
            Ok(answer)
        };
        let problem = |refusal| Problem::of(class, verb.name(), for_objects(refusal, is_object));
        Ok(match self.with_table(run).await? {
            Err(refusal @ Refusal::NoSuchSpace(_)) if is_object => {
                let objects = msgpack::items(rows).map(|entry| match verb {
                    Verb::Upsert => msgpack::items(entry).next(),
                    _ => Some(entry),
                });
                let objects =
                    objects.take(if self.options.on_error.stops { 1 } else { usize::MAX });
                let problems =
                    objects.map(|object| problem(refusal.clone()).about(object)).collect();
                Answer { value: None, problems, form: Form::Batch }
            }
            outcome => outcome.unwrap_or_else(|refusal| failed(problem(refusal))),
        })
    }

    /// An entry of `upsert_many` has a row and its operations. A refusal comes with the row.
    fn item_of<'r>(
        &self,
        table: &Table,
        entry: &'r [u8],
        verb: Verb,
        is_object: bool,
    ) -> Result<Item<'r>, (Refusal, &'r [u8])> {
        let mut pair = msgpack::items(entry);
        let (row, operations) = match (verb, pair.next(), pair.next().and_then(as_list)) {
            (Verb::Upsert, Some(row), Some(operations)) => (row, operations),
            (Verb::Upsert, ..) => {
                return Err((
                    Refusal::Unfit("Each entry should have a row and a list of operations".into()),
                    entry,
                ));
            }
            _ => (entry, Encoded::default()),
        };
        let tuple = self.tuple_of(table, row, is_object).map_err(|refusal| (refusal, row))?;
        Ok(verb.of(tuple, operations))
    }

    fn batch_answer(
        &self,
        table: &Table,
        projection: &Projection,
        items: &[Item],
        reports: &[Report],
    ) -> Answer {
        let (mut rows, mut problems) = (Vec::new(), Vec::new());
        for (item, (outcome, set)) in items.iter().zip(reports) {
            let (tuple, place) = (
                item.write.offered_tuple(),
                set.as_ref().map_or("no replica set", |it| it.as_str()),
            );
            let not_performed = |what| {
                Problem::new("NotPerformedError", format!("Operation with tuple was {what}"))
            };
            let problem = match outcome {
                Outcome::Done(row) => {
                    rows.extend(row.as_deref());
                    continue;
                }
                Outcome::Failed(fault) => Problem::of_fault(
                    "CallError",
                    fault.to_client_error().message.into(),
                    fault.clone(),
                )
                .about(tuple),
                Outcome::NotPerformed => not_performed("not performed").about(tuple),
                Outcome::RolledBack(row) => not_performed("rollback")
                    .about(row.as_ref().map(|row| projection.cut(row)).as_deref().or(tuple)),
            };
            let text = format!("Failed for {place}: Function returned an error: {}", problem.text);
            problems.push(problem.restated("CallError", text));
        }
        // The cause comes before its effects.
        problems.sort_by_key(|problem| problem.text.contains("Operation with tuple was"));
        let is_upsert = items.iter().any(|item| matches!(item.write, Write::Upsert { .. }));
        let value = match is_upsert {
            _ if self.options.noreturn => None,
            true => (problems.len() < items.len()).then(|| projection.metadata(table)),
            false => (!rows.is_empty()).then(|| projection.rows(table, rows)),
        };
        Answer { value, problems, form: Form::Batch }
    }

    pub async fn truncate(&self) -> Result<Answer> {
        let core = &self.router.core;
        let run = |table: Arc<Table>, caller| async move {
            core.take_keys(&table, 0, Caller { mode: Mode::Write, ..caller })
                .await
                .map_err(Fault::harmless)?;
            Ok(table.space.def.name.clone())
        };
        let truncated = match self.with_table(run).await? {
            Ok(space) => core
                .change_schema(|_| Ok(vec![Edit::truncation(&space)]))
                .await
                .map_err(Refusal::from),
            Err(refusal) => Err(refusal),
        };
        let truncated =
            truncated.map_err(|refusal| Problem::of("TruncateError", "truncate", refusal));
        Ok(Answer::alone_unless(truncated.map(|()| TRUE.into())))
    }
}

//! What the functions return: rows with their format, and errors as maps.

use super::super::catalog::{Refusal, Table};
use crate::proto::Code;
use crate::proto::msgpack::{self, Encode, NIL, encoded};
use crate::proto::vshard::{Fault, Values};
use crate::sharding::placement::Unplaced;
use crate::typed;

const FORMAT_FIELD: usize = 6;

#[derive(Debug)]
pub struct Problem {
    pub class: &'static str,
    pub text: String,
    /// The row of a batch that it is about.
    pub data: Option<Vec<u8>>,
    fault: Fault,
}

pub struct Answer {
    pub value: Option<Vec<u8>>,
    pub problems: Vec<Problem>,
    pub form: Form,
}

#[derive(PartialEq, Eq)]
pub enum Form {
    /// The value, and then the problem.
    Single,
    /// The value, and then a list of problems.
    Batch,
    /// Only a problem makes it a pair.
    Alone,
}

impl Problem {
    pub fn new(class: &'static str, text: impl Into<String>) -> Self {
        let text = text.into();
        Self { class, fault: Code::ILLEGAL_PARAMS.error(&*text).into(), text, data: None }
    }

    pub fn of_fault(class: &'static str, text: String, fault: Fault) -> Self {
        Self { class, text, data: None, fault }
    }

    /// `verb` is what the function does.
    pub fn of(class: &'static str, verb: &str, refusal: Refusal) -> Self {
        let is_of_one_tuple = ["InsertError", "ReplaceError", "UpsertError"].contains(&class);
        let (class, text) = match refusal.clone() {
            Refusal::NoSuchSpace(name) => (class, format!("Space {name:?} doesn't exist")),
            Refusal::Unfit(text) => (class, text),
            Refusal::Unplaced(unplaced) => {
                let (own, text) = match unplaced {
                    Unplaced::NotSharded(text) => (
                        "BucketIDError",
                        format!("Failed to get bucket ID fieldno: ShardingError: {text}"),
                    ),
                    Unplaced::Bucket(text) => ("BucketIDError", text),
                    Unplaced::Key(text) => ("ShardingKeyError", text),
                };
                match is_of_one_tuple {
                    true => (class, format!("Failed to get bucket ID: {own}: {text}")),
                    false => (own, text),
                }
            }
            Refusal::Fault(fault) if fault.is_of_delivery() => (
                class,
                format!("Failed to call {verb} on storage-side: {}", fault.to_client_error()),
            ),
            Refusal::Fault(fault) => (class, format!("Failed to {verb}: {fault}")),
        };
        Self::of_fault(class, text, refusal.into())
    }

    pub fn restated(self, class: &'static str, text: String) -> Self {
        Self { class, text, ..self }
    }

    pub fn about(self, data: Option<&[u8]>) -> Self {
        Self { data: data.map(Vec::from), ..self }
    }

    fn encode(&self, out: &mut Vec<u8>) {
        let Self { class, text, data, .. } = self;
        out.map(5 + data.iter().len()).str("class_name").str(class).str("err").str(text);
        out.str("str")
            .str(format!("{class}: {text}"))
            .str("file")
            .str("crud")
            .str("line")
            .uint(0u8);
        data.iter().for_each(|data| _ = out.str("operation_data").raw(data));
    }
}

impl From<Problem> for typed::Error {
    fn from(problem: Problem) -> Self {
        Self::from(problem.fault).within(problem.class)
    }
}

impl Answer {
    pub fn single(outcome: Result<Option<Vec<u8>>, Problem>) -> Self {
        let (value, problem) =
            outcome.map_or_else(|problem| (None, Some(problem)), |value| (value, None));
        Self { value, problems: problem.into_iter().collect(), form: Form::Single }
    }

    pub fn alone(value: Vec<u8>) -> Self {
        Self { value: Some(value), problems: Vec::new(), form: Form::Alone }
    }

    pub fn alone_unless(outcome: Result<Vec<u8>, Problem>) -> Self {
        Self { form: Form::Alone, ..Self::single(outcome.map(Some)) }
    }

    pub fn encode(&self) -> Values {
        let value = self.value.as_deref().unwrap_or(NIL);
        let mut out = Vec::with_capacity(value.len() + 2);
        let is_pair = self.form != Form::Alone || !self.problems.is_empty();
        out.array(1 + usize::from(is_pair)).raw(value);
        match (&self.problems[..], &self.form) {
            ([], Form::Alone) => {}
            ([], _) => _ = out.raw(NIL),
            (problems, Form::Batch) => _ = out.array(problems.len()),
            _ => {}
        }
        self.problems.iter().for_each(|problem| problem.encode(&mut out));
        Values(out)
    }
}

impl Table {
    /// It is as in `_space`.
    pub(super) fn format(&self) -> &[u8] {
        msgpack::items(self.space.def.tuple.bytes())
            .nth(FORMAT_FIELD)
            .unwrap_or(msgpack::EMPTY_ARRAY)
    }

    pub(super) fn position_of(&self, field: &str) -> Option<usize> {
        self.space.def.fields.iter().position(|def| def.name == field)
    }
}

/// The fields that the caller wants of each row, if not all.
pub struct Projection(pub Option<Vec<usize>>);

impl Projection {
    pub fn new(table: &Table, fields: Option<&[&str]>) -> Result<Self, Refusal> {
        let position = |name: &&str| {
            let missing =
                || Refusal::Unfit(format!("Space format doesn't contain field named {name:?}"));
            table.position_of(name).ok_or_else(missing)
        };
        fields.map(|names| names.iter().map(position).collect()).transpose().map(Self)
    }

    fn put(&self, row: &[u8], out: &mut Vec<u8>) {
        let Some(positions) = &self.0 else { return out.extend(row) };
        let fields = positions.iter().map(|at| msgpack::items(row).nth(*at).unwrap_or(NIL));
        // As in Lua, a row ends at its last value.
        let len = fields.clone().rposition(|field| field != NIL).map_or(0, |last| last + 1);
        fields.take(len).fold(out.array(len), Encode::raw);
    }

    pub fn cut(&self, row: &[u8]) -> Vec<u8> {
        let mut out = Vec::new();
        self.put(row, &mut out);
        out
    }

    pub fn metadata(&self, table: &Table) -> Vec<u8> {
        encoded(|out| out.map(1).str("metadata").raw(&self.cut(table.format())))
    }

    pub fn rows<'a>(
        &self,
        table: &Table,
        rows: impl IntoIterator<Item = &'a [u8], IntoIter: Clone>,
    ) -> Vec<u8> {
        let (rows, format) = (rows.into_iter(), table.format());
        let (count, size) =
            rows.clone().fold((0, 0), |(count, size), row| (count + 1, size + row.len()));
        encoded(|out| {
            out.reserve(format.len() + size + 32);
            self.put(format, out.map(2).str("metadata"));
            out.str("rows").array(count);
            rows.for_each(|row| self.put(row, out));
            out
        })
    }
}

//! One change to one space.

use std::fmt;
use std::sync::Arc;

use serde::de::DeserializeOwned;

use crate::proto::{self, Operations};
use crate::storage::{self, Dialect, OnFailure, Shape};
use crate::typed::{Result, Tuple};

/// One change to one space. It displays as a JSON object.
///
/// From a lycosa node it is an `Insert`, a `Replace` or a `Delete`, with the old and the new row. A write that has found
/// no row is no change. Tarantool's log, that of the first release, and a space in `wal_without_old_rows` give the
/// requests instead. A stream never goes from one form to the other:
///
/// | Operation | With old rows | As a request |
/// |---|---|---|
/// | `Insert` | New row | New row |
/// | `Replace` | Old and new row | New row; there may have been no old one |
/// | `Delete` | Old row | Key; there may have been no such row |
/// | `Update` | Comes as `Replace` | Key and operations; there may have been no such row |
/// | `Upsert` | Comes as `Insert` or `Replace` | The row to insert, and operations |
///
/// [`key`](Self::key) and [`apply`](Self::apply) work for all of them, and so serve to keep a copy.
#[derive(Clone)]
pub struct Change {
    pub(super) shape: Arc<Shape>,
    pub(super) operation: Operation,
    pub(super) old: Option<Tuple>,
    pub(super) new: Option<Tuple>,
    request: Option<Box<LoggedWrite>>,
}

/// The parts of a logged request that are no whole row.
#[derive(Clone)]
enum LoggedWrite {
    Delete { key: Tuple },
    Update { key: Tuple, operations: Operations<'static>, dialect: Dialect },
    Upsert { tuple: Tuple, operations: Operations<'static>, dialect: Dialect },
}

/// What a [`Change`] does. It displays in lower case.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Operation {
    /// Adds a row.
    Insert,
    /// Puts a row in the place of the one with its key.
    Replace,
    /// Removes a row.
    Delete,
    /// Changes a row by operations. Only as a request.
    Update,
    /// Adds a row, or changes one by operations. Only as a request.
    Upsert,
    /// Removes every row.
    Truncate,
    /// The space exists from here on, and is empty. Any earlier one of its name is gone.
    Create,
    /// Its name or format changes, and its rows stay.
    Alter,
    /// It is gone.
    Drop,
}

impl Operation {
    /// Whether the space has no rows after it.
    pub fn empties_space(self) -> bool {
        matches!(self, Self::Truncate | Self::Create | Self::Drop)
    }
}

impl fmt::Display for Operation {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Change {
    pub(super) fn of_space(shape: Arc<Shape>, operation: Operation) -> Self {
        Self { shape, operation, old: None, new: None, request: None }
    }

    pub(crate) fn of_effect(
        shape: Arc<Shape>,
        old: Option<storage::Tuple>,
        new: Option<storage::Tuple>,
    ) -> Self {
        let operation = match (&old, &new) {
            (None, _) => Operation::Insert,
            (_, None) => Operation::Delete,
            _ => Operation::Replace,
        };
        let [old, new] = [old, new].map(|tuple| tuple.map(|it| Tuple::stored(it, shape.def())));
        Self { old, new, ..Self::of_space(shape, operation) }
    }

    /// A fixup repeats a key's value, so its old row is its new one.
    pub(super) fn of_fixup(shape: Arc<Shape>, write: &proto::Write) -> Result<Self> {
        let change = Self::of_request(shape, write, Dialect::OURS)?;
        Ok(Self { old: change.new.clone(), ..change })
    }

    pub(super) fn of_request(
        shape: Arc<Shape>,
        write: &proto::Write,
        dialect: Dialect,
    ) -> Result<Self> {
        let row = |tuple: &[u8]| Tuple::stored(storage::Tuple::new(tuple), shape.def());
        let own = |Operations { list, index_base }: &Operations| Operations {
            list: list.to_vec().into(),
            index_base: *index_base,
        };
        let (operation, new, request) = match write {
            proto::Write::Insert { tuple } => (Operation::Insert, Some(row(tuple)), None),
            proto::Write::Replace { tuple } => (Operation::Replace, Some(row(tuple)), None),
            proto::Write::Delete { key, .. } | proto::Write::DeleteIf { key, .. } => {
                (Operation::Delete, None, Some(LoggedWrite::Delete { key: Tuple::of(key) }))
            }
            proto::Write::Update { key, operations, .. } => (
                Operation::Update,
                None,
                Some(LoggedWrite::Update {
                    key: Tuple::of(key),
                    operations: own(operations),
                    dialect,
                }),
            ),
            proto::Write::Upsert { tuple, operations } => (
                Operation::Upsert,
                None,
                Some(LoggedWrite::Upsert {
                    tuple: row(tuple),
                    operations: own(operations),
                    dialect,
                }),
            ),
            proto::Write::DeleteRange { .. } => {
                return Err(proto::Error::unsupported(format_args!(
                    "streaming a DELETE_RANGE of space '{}', whose row names no keys; start the stream afresh from a copy of the data",
                    shape.name()
                )).into());
            }
        };
        Ok(Self { new, request: request.map(Box::new), ..Self::of_space(shape, operation) })
    }

    /// The space's name. From a log it is the newest that is known, and empty for a space that has
    /// been dropped since.
    pub fn space(&self) -> &str {
        self.shape.name()
    }

    /// The space's id.
    pub fn space_id(&self) -> u32 {
        self.shape.id.0
    }

    /// What it does.
    pub fn operation(&self) -> Operation {
        self.operation
    }

    /// The row before it, if there was one and it is known.
    pub fn old_row<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.old.as_ref().map(Tuple::decode).transpose()
    }

    /// The row after it, if there is one and it is known.
    pub fn new_row<T: DeserializeOwned>(&self) -> Result<Option<T>> {
        self.new.as_ref().map(Tuple::decode).transpose()
    }

    /// Gives [`old_row`](Self::old_row) as it is stored.
    pub fn old_tuple(&self) -> Option<&Tuple> {
        self.old.as_ref()
    }

    /// Gives [`new_row`](Self::new_row) as it is stored.
    pub fn new_tuple(&self) -> Option<&Tuple> {
        self.new.as_ref()
    }

    /// The parts of the row's primary key. `None` for a change to a whole space, and for a row from a
    /// log whose space has been dropped since.
    ///
    /// A logged update or delete has the key as its writer spelt it. So decode it before comparing, and
    /// where the index ignores case, do so too.
    pub fn key(&self) -> Option<Tuple> {
        match self.request.as_deref() {
            Some(LoggedWrite::Delete { key } | LoggedWrite::Update { key, .. }) => {
                Some(key.clone())
            }
            _ => self.shape.key_of(&self.subject()?.0).map(|key| Tuple::of(&key)),
        }
    }

    /// The row that this change's key has after it, if it had `previous` before.
    pub fn apply(&self, previous: Option<&Tuple>) -> Result<Option<Tuple>> {
        let (operations, rules) = match (self.request.as_deref(), previous) {
            (Some(LoggedWrite::Update { operations, dialect, .. }), _) => {
                (operations, (OnFailure::Fail, *dialect))
            }
            (Some(LoggedWrite::Upsert { operations, dialect, .. }), Some(_)) => {
                (operations, (OnFailure::Skip, *dialect))
            }
            (Some(LoggedWrite::Upsert { tuple, .. }), None) => return Ok(Some(tuple.clone())),
            _ if self.operation == Operation::Alter => return Ok(previous.cloned()),
            _ => return Ok(self.new.clone()),
        };
        let Some(previous) = previous else { return Ok(None) };
        let previous = previous.placed(self.shape.def(), None)?;
        let updated = self.shape.updated(&previous.0, operations, rules)?;
        Ok(Some(Tuple::stored(updated, self.shape.def())))
    }

    /// A tuple or a key that starts as the changed row does.
    fn subject(&self) -> Option<&Tuple> {
        match self.request.as_deref() {
            Some(
                LoggedWrite::Delete { key: tuple }
                | LoggedWrite::Update { key: tuple, .. }
                | LoggedWrite::Upsert { tuple, .. },
            ) => Some(tuple),
            None => self.new.as_ref().or(self.old.as_ref()),
        }
    }

    /// One of the ids with which a system space's key starts.
    pub(super) fn number(&self, field: u32) -> Option<u32> {
        match self.subject()?.0.field(field) {
            proto::msgpack::Token::Uint(number) => number.try_into().ok(),
            _ => None,
        }
    }

    fn operations(&self) -> Option<&Operations<'static>> {
        match self.request.as_deref()? {
            LoggedWrite::Update { operations, .. } | LoggedWrite::Upsert { operations, .. } => {
                Some(operations)
            }
            LoggedWrite::Delete { .. } => None,
        }
    }

    /// Whether it is a logged UPDATE of the field with this position and name.
    pub(super) fn updates_field(&self, position: u32, name: &str) -> bool {
        use proto::msgpack::{Token, item, items};
        self.operations().is_some_and(|Operations { list, index_base }| {
            let names = [
                Token::Uint(u64::from(position) + u64::from(*index_base)),
                Token::Str(name.as_bytes()),
            ];
            items(list)
                .filter_map(|operation| item(operation, 1))
                .any(|field| names.contains(&field))
        })
    }
}

/// `space`, `space_id` and `operation`, then whichever it has of `key`, `old`, `new`, `tuple`, and
/// `operations` with the `index_base` from which they count fields.
impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (name, id) = (serde_json::Value::from(self.space()), self.space_id());
        write!(f, r#"{{"space": {name}, "space_id": {id}, "operation": "{}""#, self.operation)?;
        let offered = self.subject().filter(|_| self.operation == Operation::Upsert);
        for (name, tuple) in [
            ("key", self.key().as_ref()),
            ("old", self.old.as_ref()),
            ("new", self.new.as_ref()),
            ("tuple", offered),
        ] {
            if let Some(tuple) = tuple {
                write!(f, r#", "{name}": {tuple}"#)?;
            }
        }
        if let Some(Operations { list, index_base }) = self.operations() {
            write!(f, r#", "operations": {}, "index_base": {index_base}"#, Tuple::of(list))?;
        }
        f.write_str("}")
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

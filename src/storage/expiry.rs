//! Finding the rows whose time has come, a bounded stretch of an index at a time.

use std::ops::{Bound, Range};
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use itertools::Either;

use super::field::{FieldType, Scalar};
use super::schema::IndexDef;
use super::{Direction, KeyDef, Space, Span, Tuple};
use crate::proto::msgpack::{self, Encode, NIL, encoded};
use crate::proto::{Dml, Write};

/// One step looks at no more rows than this, and takes no more rows and bytes than the next two.
const MAX_VISITED: usize = 4096;
const MAX_ROWS: usize = 512;
const MAX_SIZE: usize = 1 << 20;

/// As milliseconds these are the years from 2001 to 2286, and as seconds nothing that anyone means.
const MILLISECONDS: Range<f64> = 1e12..1e13;

/// The place in an index from which the next step goes on.
pub struct ExpiryCursor {
    order: Arc<KeyDef>,
    last: Tuple,
}

/// Gives the seconds since the Unix epoch at which a row expires, if it does.
fn expiry_of(tuple: &Tuple, field: u32) -> Option<f64> {
    match Scalar::new(tuple.field(field), FieldType::Scalar) {
        Scalar::Datetime { seconds, nanoseconds } => {
            Some(seconds as f64 + f64::from(nanoseconds) / 1e9)
        }
        Scalar::Number(seconds) => Some(seconds.to_f64()),
        _ => None,
    }
}

/// Gives a free name for the index by which expired rows are found, unless one of `indexes` serves for that.
pub fn missing_index<'a>(
    indexes: impl IntoIterator<Item = &'a IndexDef> + Clone,
    field: u32,
    name: &str,
) -> Option<String> {
    let is_served = indexes.clone().into_iter().any(|index| index.is_sorted_by(field));
    let is_taken = indexes.into_iter().any(|index| index.name == name);
    (!is_served).then(|| format!("{name}{}", if is_taken { "_expiry" } else { "" }))
}

impl Space {
    /// It looks only at the latest time, or without an index at one row.
    pub fn seems_to_expire_in_milliseconds(&self) -> bool {
        let Some(field) = self.def.expiry_field else { return false };
        let index = self.indexes().iter().find(|index| index.def.is_sorted_by(field));
        let all = Span {
            lower: Bound::Unbounded,
            upper: Bound::Unbounded,
            direction: Direction::Backward,
        };
        let last = index.or(self.indexes().first()).and_then(|it| it.within(&all).ok()?.next());
        last.and_then(|row| expiry_of(row, field)).is_some_and(|at| MILLISECONDS.contains(&at))
    }

    /// Gives the request that deletes `row` unless its time has been changed.
    fn expiration(&self, row: &Tuple, field: u32) -> Option<Dml<'static>> {
        let value = msgpack::items(row.bytes()).nth(field as usize)?.to_vec().into();
        let write = Write::DeleteIf { key: self.key_of(row)?.into(), field, value };
        Some(Dml { space: self.def.id, write })
    }

    /// Gives the requests for the next rows that have expired by `time`, and where to go on if there may be more.
    pub fn expired(
        &self,
        time: SystemTime,
        cursor: Option<ExpiryCursor>,
    ) -> (Vec<Dml<'static>>, Option<ExpiryCursor>) {
        let (Some(field), Ok(primary)) = (self.def.expiry_field, self.primary()) else {
            return (Vec::new(), None);
        };
        let (sorted, now) = (
            self.indexes().iter().find(|index| index.def.is_sorted_by(field)),
            time.duration_since(UNIX_EPOCH).unwrap_or_default(),
        );
        let index = sorted.unwrap_or(primary);
        let last = cursor.filter(|it| Arc::ptr_eq(&it.order, &index.order)).map(|it| it.last);
        let past_nulls = sorted.filter(|it| last.is_none() && it.def.parts[0].is_nullable);
        let past_nulls = past_nulls.and_then(|index| {
            let lower = Bound::Excluded(encoded(|out| out.array(1).raw(NIL)));
            index
                .within(&Span { lower, upper: Bound::Unbounded, direction: Direction::Forward })
                .ok()
        });
        let rows =
            past_nulls.map_or_else(|| Either::Left(index.after(last.as_ref())), Either::Right);
        let (mut expired, mut size) = (Vec::new(), 0);
        for (visited, row) in (1..).zip(rows) {
            match expiry_of(row, field) {
                Some(at) if at <= now.as_secs_f64() => {
                    size += row.bytes().len();
                    expired.extend(self.expiration(row, field));
                }
                Some(at) if sorted.is_some() && !at.is_nan() => break,
                _ => {}
            }
            if visited == MAX_VISITED || expired.len() == MAX_ROWS || size >= MAX_SIZE {
                let cursor = ExpiryCursor { order: index.order.clone(), last: row.clone() };
                return (expired, Some(cursor));
            }
        }
        (expired, None)
    }
}

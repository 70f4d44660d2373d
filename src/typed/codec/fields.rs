//! Matching the fields of a struct with those of a space's format, by name.

use super::unencodable;
use crate::proto::msgpack::{self, Encode, NIL};
use crate::storage::schema::FieldDef;
use crate::typed::Result;

/// `bucket_id` is also `bucketId` and `BUCKET_ID`.
fn is_same(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|c| *c != '_').flat_map(char::to_lowercase);
    a == b || letters(a).eq(letters(b))
}

/// For each field of `format`, its position among `names`. `None` if every name is in its own place.
#[inline]
pub fn places(names: &[&str], format: &[FieldDef]) -> Result<Option<Vec<Option<usize>>>, String> {
    if names.iter().zip(format).all(|(name, field)| is_same(name, &field.name)) {
        return Ok(None);
    }
    let find = |field: &FieldDef| {
        let exact = names.iter().position(|name| *name == field.name);
        exact.or_else(|| names.iter().position(|name| is_same(name, &field.name)))
    };
    let places: Vec<_> = format.iter().map(find).collect();
    let stranger = (0..names.len()).find(|at| !places.contains(&Some(*at)));
    // With one left over on each side, they may be one field under two names.
    match stranger.zip(places.iter().position(Option::is_none)) {
        None => Ok(Some(places)),
        Some((ours, theirs)) => Err(format!(
            "the space's format has no field `{}`, and the struct none named `{}`; match them with #[serde(rename)], or declare the field",
            names[ours], format[theirs].name
        )),
    }
}

/// What a Rust value says of the fields that it does not have.
#[derive(Debug, Clone, Default)]
pub enum Kind {
    /// It is the whole tuple.
    #[default]
    Sequence,
    /// It is the start of the tuple.
    Tuple,
    Struct(Vec<&'static str>),
}

/// A row, with its fields in the order of the Rust value.
#[derive(Debug, Clone)]
pub struct Row {
    pub tuple: Vec<u8>,
    pub kind: Kind,
}

/// The fields of a row in their places. `None` stands for one that the Rust value does not know.
pub struct Placed<'a> {
    pub fields: Vec<Option<&'a [u8]>>,
    /// Nor does it know any after these.
    is_open: bool,
}

impl Row {
    pub fn place(&self, format: &[FieldDef]) -> Result<Placed<'_>> {
        let values: Vec<_> = msgpack::items(&self.tuple).collect();
        let places = match &self.kind {
            Kind::Struct(names) => places(names, format).map_err(unencodable)?,
            Kind::Sequence | Kind::Tuple => None,
        };
        let mut fields: Vec<_> = match places {
            None => values.into_iter().map(Some).collect(),
            Some(places) => {
                let unnamed = (0..values.len()).filter(|at| !places.contains(&Some(*at)));
                let places = places.iter().copied().chain(unnamed.map(Some));
                places.map(|at| at.map(|at| values[at])).collect()
            }
        };
        if !matches!(self.kind, Kind::Sequence) {
            fields.resize(fields.len().max(format.len()), None);
        }
        Ok(Placed { fields, is_open: matches!(self.kind, Kind::Struct(_)) })
    }
}

impl Placed<'_> {
    /// Whether a stored tuple may have fields that this leaves alone.
    pub fn may_lack_fields(&self) -> bool {
        self.is_open || self.fields.contains(&None)
    }

    /// The tuple, with the unknown fields of `old`.
    pub fn over(&self, old: Option<&[u8]>) -> Vec<u8> {
        let mut old = msgpack::items(old.unwrap_or(NIL)).fuse();
        let mut fields: Vec<_> = self.fields.iter().map(|own| own.or(old.next())).collect();
        fields.extend(old.filter(|_| self.is_open).map(Some));
        fields.truncate(fields.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        msgpack::encoded(|out| {
            fields.iter().fold(out.array(fields.len()), |out, field| out.raw(field.unwrap_or(NIL)))
        })
    }
}

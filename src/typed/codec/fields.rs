//! Matching the fields of a struct with those of a space's format, by name.

use std::borrow::Cow;

use super::native::native;
use super::unencodable;
use crate::proto::msgpack::{self, Encode, NIL};
use crate::storage::schema::FieldDef;
use crate::typed::Result;

/// `bucket_id` is also `bucketId` and `BUCKET_ID`.
pub fn is_same(a: &str, b: &str) -> bool {
    let letters = |name| str::chars(name).filter(|c| *c != '_').flat_map(char::to_lowercase);
    a == b || letters(a).eq(letters(b))
}

/// How the names of a struct fit a format, if they are not in its order.
pub struct Fit {
    /// For each field of the format, its position among the names.
    pub places: Vec<Option<usize>>,
    /// The positions of the other names, which go after the format's fields.
    pub rest: Vec<usize>,
}

impl Fit {
    #[inline]
    pub fn of(names: &[&str], format: &[FieldDef]) -> Option<Self> {
        if names.iter().zip(format).all(|(name, field)| is_same(name, &field.name)) {
            return None;
        }
        let find = |field: &FieldDef| {
            let exact = names.iter().position(|name| *name == field.name);
            exact.or_else(|| names.iter().position(|name| is_same(name, &field.name)))
        };
        let places: Vec<_> = format.iter().map(find).collect();
        let rest = (0..names.len()).filter(|at| !places.contains(&Some(*at))).collect();
        Some(Self { places, rest })
    }

    /// With one left over on each side, they may be one field under two names.
    pub fn ambiguity(&self, names: &[&str], format: &[FieldDef]) -> Option<String> {
        let (ours, theirs) = self.rest.first().zip(self.places.iter().position(Option::is_none))?;
        Some(format!(
            "the space's format has no field `{}`, and the struct none named `{}`; match them with #[serde(rename)], or declare the field",
            names[*ours], format[theirs].name
        ))
    }

    /// The position of the name for each field of a tuple.
    pub fn positions(self) -> impl Iterator<Item = Option<usize>> {
        self.places.into_iter().chain(self.rest.into_iter().map(Some))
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
    pub fields: Vec<Option<Cow<'a, [u8]>>>,
    /// Nor does it know any after these.
    is_open: bool,
}

impl Row {
    pub fn place(&self, format: &[FieldDef]) -> Result<Placed<'_>> {
        let values: Vec<_> = msgpack::items(&self.tuple).collect();
        let names = if let Kind::Struct(names) = &self.kind { &names[..] } else { &[] };
        let mut fields: Vec<_> = match Fit::of(names, format) {
            None => values.into_iter().map(|value| Some(value.into())).collect(),
            Some(fit) => {
                fit.ambiguity(names, format).map_or(Ok(()), Err).map_err(unencodable)?;
                fit.positions().map(|at| at.map(|at| values[at].into())).collect()
            }
        };
        for (field, def) in fields.iter_mut().zip(format) {
            if let Some(Cow::Borrowed(value)) = *field {
                *field = Some(native(value, def.kind));
            }
        }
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
        let mut fields: Vec<_> =
            self.fields.iter().map(|own| own.as_deref().or(old.next())).collect();
        fields.extend(old.filter(|_| self.is_open).map(Some));
        fields.truncate(fields.iter().rposition(Option::is_some).map_or(0, |last| last + 1));
        msgpack::encoded(|out| {
            fields.iter().fold(out.array(fields.len()), |out, field| out.raw(field.unwrap_or(NIL)))
        })
    }
}

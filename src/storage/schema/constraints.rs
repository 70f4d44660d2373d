//! The constraints, foreign keys and default functions in a tuple of `_space`.

use super::{FieldDef, Options};
use crate::proto::SpaceId;
use crate::proto::msgpack::{self, Reader, Token};

/// The id of a row in `_func`.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct FunctionId(pub u32);

/// A function that must return true.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Constraint {
    pub name: String,
    pub function: FunctionId,
    /// It is given this field, or else the whole tuple.
    pub field: Option<u32>,
}

/// A function that gives a field's value, where a new tuple has none.
#[derive(Debug)]
pub struct DefaultFunction {
    pub field: u32,
    pub function: FunctionId,
    /// This is the field's `default`, encoded.
    pub argument: Option<Vec<u8>>,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ForeignKey {
    pub name: String,
    pub parent: SpaceId,
    /// Each has a field of this space, and the parent's that it must equal.
    pub fields: Vec<(FieldName, FieldName)>,
    /// It stands in the definition of this field. Otherwise it is among the space's options.
    pub field: Option<u32>,
}

/// A name is looked up at each use, since the other space's format may change.
#[derive(Debug, Clone, PartialEq, Eq)]
pub enum FieldName {
    Number(u32),
    Text(String),
}

impl FieldName {
    fn read(value: &[u8]) -> Option<Self> {
        let mut reader = Reader::new(value);
        match reader.peek().ok()? {
            Token::Str(_) => reader.text().ok().map(|name| Self::Text(name.into())),
            _ => reader.uint().ok().map(Self::Number),
        }
    }

    pub fn number_in(&self, fields: &[FieldDef]) -> Option<u32> {
        match self {
            Self::Number(number) => Some(*number),
            Self::Text(name) => (0..).zip(fields).find(|(_, it)| it.name == *name).map(|it| it.0),
        }
    }
}

/// Gives the names and the encoded values of a map.
fn entries<'a>(
    options: Options<'a>,
    name: &'static str,
) -> impl Iterator<Item = Result<(String, &'a [u8]), String>> {
    let map = options.get(name).and_then(|mut reader| reader.value().ok());
    map.into_iter().flat_map(msgpack::pairs).map(move |(key, value)| {
        let key = super::identifier(&mut Reader::new(key));
        Ok((key.map_err(|_| format!("{name} name is expected to be an identifier"))?, value))
    })
}

impl Constraint {
    /// `options` are those of `field`, or of the space.
    pub(super) fn read_all(options: Options, field: Option<u32>) -> Result<Vec<Self>, String> {
        let read = |(name, value)| {
            let id = Reader::new(value).uint();
            let id = id.map_err(|_| "constraint function ID is expected to be a number")?;
            Ok(Self { name, function: FunctionId(id), field })
        };
        entries(options, "constraint").map(|entry| entry.and_then(read)).collect()
    }
}

impl ForeignKey {
    /// `options` are those of `field`, or of the space `own`.
    pub(super) fn read_all(
        options: Options,
        own: SpaceId,
        field: Option<u32>,
    ) -> Result<Vec<Self>, String> {
        let read = |(name, value)| {
            let key = Options::read(&mut Reader::new(value));
            let key = key.map_err(|_| "foreign key definition is expected to be a map")?;
            key.check(&[("space", super::Value::Unsigned), ("field", super::Value::Any)])?;
            let named = key.get("field").and_then(|mut reader| reader.value().ok());
            let named = named.ok_or("foreign key definition is expected to have a field")?;
            let fields: Option<Vec<_>> = match field {
                Some(own) => FieldName::read(named).map(|it| vec![(FieldName::Number(own), it)]),
                None => msgpack::pairs(named)
                    .map(|(own, other)| FieldName::read(own).zip(FieldName::read(other)))
                    .collect(),
            };
            let fields = fields.filter(|fields| !fields.is_empty()).ok_or(match field {
                Some(_) => "foreign key: field must be number or string",
                None => "foreign key: field must be a map of local to foreign fields",
            })?;
            Ok(Self { name, parent: key.number("space")?.map_or(own, SpaceId), fields, field })
        };
        entries(options, "foreign_key").map(|entry| entry.and_then(read)).collect()
    }
}

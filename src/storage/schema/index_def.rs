//! A tuple of `_index`.

use std::fmt;

use itertools::Itertools;

use super::{Options, SpaceDef, identifier};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Error, IndexId, Result};
use crate::storage::field::FieldType;
use crate::storage::key::Part;
use crate::storage::tuple::Tuple;

const MAX_ID: IndexId = IndexId(127);
const MAX_PARTS: u32 = 255;
/// `none` and `binary`, which compare bytes.
const BYTE_COLLATIONS: [u32; 2] = [0, 3];

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum IndexKind {
    Tree,
    /// Stored as a tree, since it promises no order; it only allows fewer iterators.
    Hash,
    Bitset,
    Rtree,
}

impl fmt::Display for IndexKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Debug)]
pub struct IndexDef {
    pub id: IndexId,
    pub name: String,
    pub kind: IndexKind,
    pub is_unique: bool,
    pub parts: Vec<Part>,
    /// What keeps lycosa from building this index. Never set for a primary one.
    pub unsupported: Option<&'static str>,
}

impl IndexDef {
    pub fn parse(tuple: &Tuple, space: &SpaceDef) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        reader.array()?;
        reader.skip(1)?;
        let (id, name) = (IndexId(reader.uint()?), identifier(&mut reader)?);
        let (kind, unsupported) = match reader.text()?.to_ascii_lowercase().as_str() {
            "tree" => (IndexKind::Tree, None),
            "hash" => (IndexKind::Hash, None),
            "bitset" => (IndexKind::Bitset, Some("BITSET indexes")),
            "rtree" => (IndexKind::Rtree, Some("RTREE indexes")),
            _ => {
                let text = format!(
                    "Unsupported index type supplied for index '{name}' in space '{}'",
                    space.name
                );
                return Err(Code::INDEX_TYPE.error(text));
            }
        };
        let options = Options::read(&mut reader)?;
        let wrong =
            |problem| Code::WRONG_INDEX_OPTIONS.error(format!("Wrong index options: {problem}"));
        let is_unique = options.flag("unique").map_err(wrong)?.unwrap_or(true);
        let mut def = Self { id, name, kind, is_unique, parts: Vec::new(), unsupported };
        if options.number("func").map_err(wrong)?.is_some_and(|function| function != 0) {
            def.unsupported = Some("functional indexes");
        }

        let part_count = reader.array()?;
        if part_count > MAX_PARTS {
            return Err(def.invalid(space, "too many key parts"));
        }
        for ordinal in 1..=part_count {
            let wrong = |problem| {
                Code::WRONG_INDEX_PARTS.error(format!("Wrong index part {ordinal}: {problem}"))
            };
            def.read_part(reader.value()?).map_err(wrong)?;
        }
        def.check(space)?;
        Ok(def)
    }

    /// A part is `[field, type]` or a map of options.
    fn read_part(&mut self, bytes: &[u8]) -> Result<(), String> {
        let mut reader = Reader::new(bytes);
        let (field, kind, options) = match reader.token() {
            Ok(Token::Array(2..)) => (reader.uint().ok(), reader.text().ok(), Options(&[])),
            Ok(Token::Map(_)) => {
                (Options(bytes).number("field")?, Options(bytes).text("type")?, Options(bytes))
            }
            _ => return Err("expected a map, or an array of a field number and a type".into()),
        };
        let field = field.ok_or("field number is missing")?;
        let kind = kind.and_then(FieldType::named).ok_or("unknown field type")?;
        let is_descending = match options.text("sort_order")? {
            None | Some("asc") => false,
            Some("desc") => true,
            Some(_) => return Err("unknown sort order".into()),
        };
        if let Some(collation) = options.number("collation")? {
            if !matches!(kind, FieldType::String | FieldType::Scalar) {
                return Err("collation is only reasonable for 'string' and 'scalar' parts".into());
            }
            if !BYTE_COLLATIONS.contains(&collation) {
                self.unsupported = Some("collations");
            }
        }
        if options.text("path")?.is_some() {
            self.unsupported = Some("JSON-path and multikey indexes");
        }
        if kind == FieldType::Decimal {
            self.unsupported = Some("decimals in indexed fields");
        }
        let is_nullable = options.flag("is_nullable")? == Some(true);
        let excludes_null = options.flag("exclude_null")? == Some(true);
        self.parts.push(Part { field, kind, is_nullable, excludes_null, is_descending });
        Ok(())
    }

    fn check(&self, space: &SpaceDef) -> Result<()> {
        let invalid = |problem: &str| Err(self.invalid(space, problem));
        let is_primary = self.id == IndexId::PRIMARY;
        let is_nullable = self.parts.iter().any(|part| part.is_nullable);
        if self.id > MAX_ID {
            return invalid("index id too big");
        }
        if let Some(refusal) = self.refusal(space) {
            return if is_primary { Err(refusal) } else { Ok(()) };
        }
        if is_primary && !self.is_unique {
            return invalid("primary key must be unique");
        }
        if self.parts.is_empty() {
            return invalid("part count must be positive");
        }
        if !self.parts.iter().map(|part| part.field).all_unique() {
            return invalid("same key part is indexed twice");
        }
        if let Some(part) = self.parts.iter().find(|part| !part.kind.is_indexable()) {
            return invalid(&format!("field type '{}' is not supported", part.kind));
        }
        if self.parts.iter().any(|part| part.excludes_null && !part.is_nullable) {
            return invalid("exclude_null=true and is_nullable=false are incompatible");
        }
        if is_primary && is_nullable {
            let text =
                format!("Primary index of space '{}' can not contain nullable parts", space.name);
            return Err(Code::NULLABLE_PRIMARY.error(text));
        }
        match self.kind {
            IndexKind::Hash if is_nullable => {
                Err(Code::UNSUPPORTED.error("HASH does not support nullable parts"))
            }
            IndexKind::Hash if !self.is_unique => invalid("HASH index must be unique"),
            _ => Ok(()),
        }
    }

    fn invalid(&self, space: &SpaceDef, problem: &str) -> Error {
        Code::MODIFY_INDEX.error(format!(
            "Can't create or modify index '{}' in space '{}': {problem}",
            self.name, space.name
        ))
    }

    /// Why a client can neither define this index nor query it, if it cannot.
    pub fn refusal(&self, space: &SpaceDef) -> Option<Error> {
        let refuse = |what| {
            Error::unsupported(format_args!(
                "{what} (index '{}' of space '{}')",
                self.name, space.name
            ))
        };
        self.unsupported.map(refuse)
    }
}

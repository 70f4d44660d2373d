//! A tuple of `_index`.

use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use super::{Collation, Options, SpaceDef, identifier};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Error, IndexId, Result};
use crate::storage::field::FieldType;
use crate::storage::key::Part;
use crate::storage::path::{self, Step};
use crate::storage::tuple::Tuple;

const MAX_ID: IndexId = IndexId(127);
const MAX_PARTS: u32 = 255;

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
    /// Its parts are of what a Lua function returns, not of the tuple.
    pub is_functional: bool,
    /// Of an RTREE index.
    pub dimension: u32,
    /// What keeps lycosa from building this index. Never set for a primary one.
    pub unsupported: Option<&'static str>,
}

impl IndexDef {
    /// `collation` finds a tuple of `_collation` by its id.
    pub fn parse<'a>(
        tuple: &Tuple,
        space: &SpaceDef,
        collation: impl Fn(u32) -> Option<&'a Tuple>,
    ) -> Result<Self> {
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
        let dimension = options.number("dimension").map_err(wrong)?.unwrap_or(2);
        let mut def = Self {
            id,
            name,
            kind,
            is_unique,
            parts: Vec::new(),
            is_functional: false,
            dimension,
            unsupported,
        };
        if options.number("func").map_err(wrong)?.is_some_and(|function| function != 0) {
            (def.is_functional, def.unsupported) = (true, Some("functional indexes"));
        }

        let part_count = reader.array()?;
        if part_count > MAX_PARTS {
            return Err(def.invalid(space, "too many key parts"));
        }
        for ordinal in 1..=part_count {
            let wrong = |problem| {
                Code::WRONG_INDEX_PARTS.error(format!("Wrong index part {ordinal}: {problem}"))
            };
            let (mut part, collation_id) = read_part(reader.value()?).map_err(wrong)?;
            part.is_hashed = kind == IndexKind::Hash;
            if let Some(id) = collation_id {
                part.collation = Collation::parse(
                    collation(id).ok_or_else(|| wrong("collation not found by id".into()))?,
                )?
                .map(Arc::new);
            }
            let array_of = |part: &Part| {
                part.around_each().map(|(to_array, _)| (part.field, to_array.to_vec()))
            };
            if !def.parts.iter().chain([&part]).filter_map(array_of).all_equal() {
                return Err(wrong("incompatible multikey index path".into()));
            }
            def.parts.push(part);
        }
        def.check(space)?;
        Ok(def)
    }

    fn check(&self, space: &SpaceDef) -> Result<()> {
        let invalid = |problem: &str| Err(self.invalid(space, problem));
        let is_primary = self.id == IndexId::PRIMARY;
        let is_nullable = self.parts.iter().any(|part| part.is_nullable);
        if self.id > MAX_ID {
            return invalid("index id too big");
        }
        if let Some(refusal) = self.refusal(space) {
            return if is_primary {
                Err(refusal)
            } else {
                self.check_unbuilt().map_err(|problem| self.invalid(space, problem))
            };
        }
        let is_multikey = self.parts.iter().any(|part| part.around_each().is_some());
        if is_primary && !self.is_unique {
            return invalid("primary key must be unique");
        }
        if self.parts.is_empty() {
            return invalid("part count must be positive");
        }
        if !self.parts.iter().map(|part| (part.field, &part.path)).all_unique() {
            return invalid("same key part is indexed twice");
        }
        if let Some(part) = self.parts.iter().find(|part| !part.kind.is_indexable()) {
            return invalid(&format!("field type '{}' is not supported", part.kind));
        }
        if self.parts.iter().any(|part| part.excludes_null && !part.is_nullable) {
            return invalid("exclude_null=true and is_nullable=false are incompatible");
        }
        if is_primary && is_multikey {
            return invalid("primary key cannot be multikey");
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
            IndexKind::Hash if self.parts.iter().any(|part| part.is_descending) => {
                invalid("sort_order is only supported by memtx TREE index")
            }
            IndexKind::Hash if !self.is_unique => invalid("HASH index must be unique"),
            IndexKind::Hash if is_multikey => invalid("HASH index cannot be multikey"),
            _ => Ok(()),
        }
    }

    /// The little that is needed for a Tarantool peer to accept the definition.
    fn check_unbuilt(&self) -> Result<(), &'static str> {
        match (self.kind, &self.parts[..]) {
            (IndexKind::Tree | IndexKind::Hash, _) => Ok(()),
            _ if self.is_unique => Err("BITSET and RTREE indexes can not be unique"),
            (_, [Part { is_nullable: true, .. }]) => {
                Err("BITSET and RTREE indexes do not support nullable parts")
            }
            (IndexKind::Rtree, [Part { kind: FieldType::Array, .. }]) => Ok(()),
            (IndexKind::Rtree, _) => Err("RTREE index must have one part, of type ARRAY"),
            (
                _,
                [
                    Part {
                        kind: FieldType::Unsigned | FieldType::String | FieldType::Varbinary,
                        ..
                    },
                ],
            ) => Ok(()),
            _ => Err("BITSET index must have one part, of type NUM or STR or VARBINARY"),
        }
    }

    pub fn invalid(&self, space: &SpaceDef, problem: &str) -> Error {
        Code::MODIFY_INDEX.error(format!(
            "Can't create or modify index '{}' in space '{}': {problem}",
            self.name, space.name
        ))
    }

    /// Why this index cannot be queried, if it cannot.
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

/// A part is `[field, type]` or a map of options. Its collation is returned by id.
fn read_part(bytes: &[u8]) -> Result<(Part, Option<u32>), String> {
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
        None | Some("asc" | "undef") => false,
        Some("desc") => true,
        Some(_) => return Err("unknown sort order".into()),
    };
    // Collation 0 is none at all.
    let collation = options.number("collation")?.filter(|id| *id != 0);
    if collation.is_some() && !matches!(kind, FieldType::String | FieldType::Scalar) {
        return Err("collation is only reasonable for 'string' and 'scalar' parts".into());
    }
    let path =
        path::parse(options.text("path")?.unwrap_or_default()).map_err(|_| "invalid path")?;
    if path.iter().filter(|step| **step == Step::Each).count() > 1 {
        return Err("no more than one array index placeholder [*] is allowed in JSON path".into());
    }
    let is_nullable = options.flag("is_nullable")? == Some(true);
    let excludes_null = options.flag("exclude_null")? == Some(true);
    Ok((
        Part {
            field,
            path,
            kind,
            collation: None,
            is_nullable,
            excludes_null,
            is_descending,
            is_hashed: false,
        },
        collation,
    ))
}

//! A tuple of `_index`.

use std::collections::HashMap;
use std::fmt;
use std::sync::Arc;

use itertools::Itertools;

use super::options::{Known, NullableAction, Value};
use super::{
    Collation, FunctionId, Options, SpaceDef, Strictness, ensure, identifier, is_too_long,
};
use crate::proto::msgpack::{self, Encode, Reader, Token};
use crate::proto::{Code, Error, IndexId, Result};
use crate::storage::field::FieldType;
use crate::storage::key::Part;
use crate::storage::path::{self, Step};
use crate::storage::tuple::Tuple;

const MAX_ID: IndexId = IndexId(127);
const MAX_PARTS: u32 = 255;
const MAX_FIELD: u32 = i16::MAX as u32;
pub const MAX_DIMENSION: usize = 20;

const INDEX_OPTIONS: &Known = &[
    ("unique", Value::Flag),
    ("hint", Value::Flag),
    ("func", Value::Unsigned),
    ("dimension", Value::Integer),
    ("distance", Value::OneOf(&["euclid", "manhattan"])),
    ("range_size", Value::Integer),
    ("page_size", Value::Integer),
    ("run_count_per_level", Value::Integer),
    ("run_size_ratio", Value::Number),
    ("bloom_fpr", Value::Number),
    ("lsn", Value::Integer),
    ("sql", Value::Any),
];
const PART_OPTIONS: &Known = &[
    ("field", Value::Unsigned),
    ("type", Value::Text),
    ("path", Value::Text),
    ("collation", Value::Unsigned),
    ("is_nullable", Value::Flag),
    ("nullable_action", Value::Text),
    ("exclude_null", Value::Flag),
    ("sort_order", Value::OneOf(&["asc", "desc", "undef"])),
];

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
    /// One for each part.
    actions: Vec<NullableAction>,
    /// The parts are of what this returns, and not of the tuple.
    pub function: Option<FunctionId>,
    /// It is `None` unless that function has been [found](Self::with_function), and is fit for an index.
    pub key_source: Option<KeySource>,
    /// Only an RTREE index has these two.
    pub dimension: usize,
    pub distance: Distance,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Distance {
    Euclid,
    Manhattan,
}

/// The Lua code of a functional index.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct KeySource {
    pub name: String,
    pub body: String,
    pub is_sandboxed: bool,
    pub is_multikey: bool,
}

impl KeySource {
    /// `row` is of `_func`.
    fn read(row: &Tuple) -> Option<Self> {
        let field = |number| msgpack::seek(row.bytes(), number);
        let [name, language, body] = [2, 4, 5].map(|number| field(number)?.text().ok());
        let [is_pure, is_sandboxed] = [11, 12].map(|flag| row.field(flag) == Token::Bool(true));
        let options = Options::read(&mut field(15)?).ok()?;
        Some(Self {
            name: name?.into(),
            body: body.filter(|body| !body.is_empty())?.into(),
            is_sandboxed,
            is_multikey: options.flag("is_multikey") == Ok(Some(true)),
        })
        .filter(|_| is_pure && language.is_some_and(|it| it.eq_ignore_ascii_case("lua")))
    }
}

impl IndexDef {
    /// Whether it has each tuple once, in the rising order of this field. Those without a value may be left out.
    pub fn is_sorted_by(&self, field: u32) -> bool {
        let Some((first, others)) = self.parts.split_first() else { return false };
        (self.kind, self.function) == (IndexKind::Tree, None)
            && first.field == field
            && first.path.is_empty()
            && !first.is_descending
            && others.iter().all(|part| !part.excludes_null && part.around_each().is_none())
    }

    /// `collation` finds a tuple of `_collation` by its id.
    pub fn parse<'a>(
        tuple: &Tuple,
        space: &SpaceDef,
        collation: impl Fn(u32) -> Option<&'a Tuple>,
    ) -> Result<Self> {
        Self::read(tuple, space, Strictness::Log, collation)
    }

    /// Of several faults it reports the one that Tarantool does.
    pub fn read<'a>(
        tuple: &Tuple,
        space: &SpaceDef,
        strictness: Strictness,
        collation: impl Fn(u32) -> Option<&'a Tuple>,
    ) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        let count = reader.array()?;
        strictness.require(|| {
            ensure(count == 6, || {
                Code::WRONG_INDEX_RECORD
                    .error(format!("Wrong record in _index space: got {count} fields, expected 6"))
            })
        })?;
        reader.skip(1)?;
        let (id, mut name) = (IndexId(reader.uint()?), Reader::new(reader.value()?));
        let kinds = [IndexKind::Tree, IndexKind::Hash, IndexKind::Bitset, IndexKind::Rtree];
        let kind = reader.blob()?;
        let kind =
            kinds.into_iter().find(|it| it.to_string().as_bytes().eq_ignore_ascii_case(kind));
        let options = Options::read(&mut reader)?;
        let wrong =
            |problem| Code::WRONG_INDEX_OPTIONS.error(format!("Wrong index options: {problem}"));
        strictness.require(|| check_options(options)).map_err(wrong)?;
        ensure(!is_too_long(&name), || invalid("", space, "index name is too long"))?;
        let name = identifier(&mut name)?;
        let (parts, count) = (reader.rest(), reader.array()?);
        ensure(count > 0, || invalid(&name, space, "part count must be positive"))?;
        ensure(count <= MAX_PARTS, || invalid(&name, space, "too many key parts"))?;
        let function = options.number("func").map_err(wrong)?.filter(|id| *id != 0);
        let distance = options.text("distance").ok().flatten().unwrap_or_default();
        let def = Self {
            id,
            name,
            kind: kind.unwrap_or(IndexKind::Tree),
            is_unique: options.flag("unique").map_err(wrong)?.unwrap_or(true),
            actions: msgpack::items(parts)
                .map(|part| Options::read(&mut Reader::new(part)).unwrap_or(Options::NONE).action())
                .collect(),
            parts: read_parts(&mut reader, (count, kind), strictness, collation)?,
            function: function.map(FunctionId),
            key_source: None,
            dimension: options.float("dimension").map_or(2, |dimension| dimension as usize),
            distance: match distance.eq_ignore_ascii_case("manhattan") {
                true => Distance::Manhattan,
                false => Distance::Euclid,
            },
        };
        // Such an index leaves out the tuples that it cannot take, so it is safe with any parts.
        if strictness == Strictness::Log && def.is_special() && id != IndexId::PRIMARY {
            return Ok(def);
        }
        def.check_parts(space, strictness)?;
        def.check_kind(space, kind)?;
        strictness.require(|| {
            let has_hint = options.flag("hint") == Ok(Some(true));
            let problem = "hint is only reasonable with memtx tree index";
            ensure(!has_hint || def.kind != IndexKind::Hash, || def.invalid(space, problem))
        })?;
        Ok(def)
    }

    /// `find` gives a tuple of `_func`.
    pub fn with_function<'a>(self, find: impl Fn(FunctionId) -> Option<&'a Tuple>) -> Self {
        Self { key_source: self.function.and_then(find).and_then(KeySource::read), ..self }
    }

    /// Whether it is a BITSET, RTREE or functional index. A primary one never is.
    pub fn is_special(&self) -> bool {
        self.function.is_some() || matches!(self.kind, IndexKind::Bitset | IndexKind::Rtree)
    }

    /// Checks the function that a request has asked for.
    pub fn check_function<'a>(&self, find: impl Fn(FunctionId) -> Option<&'a Tuple>) -> Result<()> {
        let Some(id) = self.function else { return Ok(()) };
        let wrong = |problem| {
            Code::FUNC_INDEX_PARTS.error(format!("Wrong functional index definition: {problem}"))
        };
        ensure(self.parts.iter().all(|part| part.path.is_empty()), || {
            wrong("key parts can not have JSON paths")
        })?;
        ensure((0..).zip(&self.parts).all(|(field, part)| part.field == field), || {
            wrong("key part numbers must be sequential and first part number must be 1")
        })?;
        let missing =
            || Code::NO_SUCH_FUNCTION.error(format!("Function '{}' does not exist", id.0));
        let row = find(id).ok_or_else(missing)?;
        ensure(self.key_source.is_some(), || {
            Code::WRONG_INDEX_OPTIONS.error(format!(
                "Wrong index options: function '{}' doesn't meet functional index function criteria (stored, deterministic, written in Lua)",
                msgpack::seek(row.bytes(), 2).and_then(|mut name| name.text().ok()).unwrap_or_default()
            ))
        })
    }

    /// Parses keys that are only extracted, and never ordered.
    pub fn parse_uncollated(tuple: &Tuple, space: &SpaceDef) -> Result<Self> {
        let binary = Tuple::new(
            Vec::new().array(6).uint(0u8).str("none").uint(1u8).str("BINARY").str("").map(0),
        );
        Self::parse(tuple, space, |_| Some(&binary))
    }

    /// Checks what a request asks for. The format and the parts may not ask for two actions on one field, other than
    /// the default.
    pub fn check_actions(space: &SpaceDef, indexes: &[Arc<Self>]) -> Result<()> {
        use NullableAction::{Default, None};

        let declared = (0..).zip(&space.fields).map(|(at, field)| ((at, &[][..]), &field.action));
        let mut actions: HashMap<_, _> = declared.collect();
        let indexes = indexes.iter().sorted_by_key(|index| index.id);
        for (part, action) in indexes.flat_map(|index| index.parts.iter().zip(&index.actions)) {
            let held = actions.entry((part.field, &part.path)).or_insert(action);
            match (*held, action) {
                (Default, None) if part.path.is_empty() => {}
                (Default, _) | (None, Default) => *held = action,
                _ if action == &Default || *held == action => {}
                _ => {
                    return Err(Code::ACTION_MISMATCH.error(format!(
                        "Field {} has another on conflict action in the index parts",
                        u64::from(part.field) + 1
                    )));
                }
            }
        }
        Ok(())
    }

    fn is_multikey(&self) -> bool {
        self.parts.iter().any(|part| part.around_each().is_some())
    }

    fn check_parts(&self, space: &SpaceDef, strictness: Strictness) -> Result<()> {
        let is_primary = self.id == IndexId::PRIMARY;
        let problem = if self.id > MAX_ID {
            "index id too big"
        } else if is_primary && !self.is_unique {
            "primary key must be unique"
        } else if is_primary && self.is_multikey() {
            "primary key cannot be multikey"
        } else if is_primary && self.function.is_some() {
            "primary key can not use a function"
        } else if strictness == Strictness::Request
            && self.parts.iter().any(|part| part.field > MAX_FIELD)
        {
            "field no is too big"
        } else if !self.parts.iter().map(|part| (part.field, &part.path)).all_unique() {
            "same key part is indexed twice"
        } else {
            return Ok(());
        };
        Err(self.invalid(space, problem))
    }

    /// `kind` is `None` if its name is unknown.
    fn check_kind(&self, space: &SpaceDef, kind: Option<IndexKind>) -> Result<()> {
        use FieldType::{Array, String, Unsigned, Varbinary};
        use IndexKind::{Bitset, Hash, Rtree, Tree};

        let is_nullable = self.parts.iter().any(|part| part.is_nullable);
        if is_nullable && self.id == IndexId::PRIMARY {
            let text =
                format!("Primary index of space '{}' can not contain nullable parts", space.name);
            return Err(Code::NULLABLE_PRIMARY.error(text));
        }
        if is_nullable && kind != Some(Tree) {
            let kind = kind.map_or("This index type".into(), |kind| kind.to_string());
            return Err(Code::UNSUPPORTED.error(format!("{kind} does not support nullable parts")));
        }
        let Some(kind) = kind else {
            return Err(Code::INDEX_TYPE.error(format!(
                "Unsupported index type supplied for index '{}' in space '{}'",
                self.name, space.name
            )));
        };
        let unindexable = self.parts.iter().find(|part| !part.kind.is_indexable());
        let problem = match (kind, self.parts[0].kind, unindexable) {
            (Hash, ..) if !self.is_unique => "HASH index must be unique".into(),
            (Bitset | Rtree, ..) if self.parts.len() > 1 => {
                format!("{kind} index key can not be multipart")
            }
            (Bitset | Rtree, ..) if self.is_unique => format!("{kind} index can not be unique"),
            (Hash | Bitset | Rtree, ..) if self.is_multikey() => {
                format!("{kind} index cannot be multikey")
            }
            (Hash | Bitset | Rtree, ..) if self.function.is_some() => {
                format!("{kind} index can not use a function")
            }
            (Rtree, Array, _) if !(1..=MAX_DIMENSION).contains(&self.dimension) => {
                let range = format!("must belong to range [1, {MAX_DIMENSION}]");
                return Err(self.lacks(&format!("dimension ({}): {range}", self.dimension), space));
            }
            (Rtree, Array, _) | (Bitset, Unsigned | String | Varbinary, _) => return Ok(()),
            (Rtree, ..) => "RTREE index field type must be ARRAY".into(),
            (Bitset, ..) => "BITSET index field type must be NUM or STR or VARBINARY".into(),
            (.., Some(part)) => format!("field type '{}' is not supported", part.kind),
            (.., None) => return Ok(()),
        };
        Err(self.invalid(space, &problem))
    }

    pub fn invalid(&self, space: &SpaceDef, problem: &str) -> Error {
        invalid(&self.name, space, problem)
    }

    pub fn lacks(&self, feature: &str, space: &SpaceDef) -> Error {
        Code::UNSUPPORTED_INDEX_FEATURE.error(format!(
            "Index '{}' ({}) of space '{}' (memtx) does not support {feature}",
            self.name, self.kind, space.name
        ))
    }
}

fn invalid(name: &str, space: &SpaceDef, problem: &str) -> Error {
    let space = &space.name;
    Code::MODIFY_INDEX
        .error(format!("Can't create or modify index '{name}' in space '{space}': {problem}"))
}

/// Tarantool checks vinyl's options for an index of any engine.
fn check_options(options: Options) -> Result<(), String> {
    options.check(INDEX_OPTIONS)?;
    let page_size = options.float("page_size").unwrap_or(8192.0);
    let range_size = options.float("range_size").filter(|size| *size > 0.0).unwrap_or(f64::MAX);
    let is_above = |name, least| options.float(name).is_none_or(|value| value > least);
    ensure(
        page_size > 0.0 && page_size <= range_size,
        || "page_size must be greater than 0 and less than or equal to range_size",
    )?;
    ensure(is_above("run_count_per_level", 0.0), || "run_count_per_level must be greater than 0")?;
    ensure(is_above("run_size_ratio", 1.0), || "run_size_ratio must be greater than 1")?;
    ensure(options.float("bloom_fpr").is_none_or(|rate| rate > 0.0 && rate <= 1.0), || {
        "bloom_fpr must be greater than 0 and less than or equal to 1".into()
    })
}

fn read_parts<'a>(
    reader: &mut Reader,
    (count, kind): (u32, Option<IndexKind>),
    strictness: Strictness,
    collation: impl Fn(u32) -> Option<&'a Tuple>,
) -> Result<Vec<Part>> {
    let (mut parts, has_pairs) = (Vec::new(), matches!(reader.peek()?, Token::Array(_)));
    for ordinal in 1..=count {
        let wrong = |problem: String| {
            Code::WRONG_INDEX_PARTS.error(format!("Wrong index part {ordinal}: {problem}"))
        };
        let is_pair = matches!(reader.peek()?, Token::Array(_));
        let expected = if has_pairs { "expected an array" } else { "expected a map" };
        strictness.require(|| ensure(is_pair == has_pairs, || wrong(expected.into())))?;
        let (mut part, collation_id) =
            read_part(reader.value()?, kind, strictness).map_err(wrong)?;
        if let Some(id) = collation_id {
            let found = collation(id).ok_or_else(|| wrong("collation not found by id".into()))?;
            part.collation = Collation::parse(found)?.map(Arc::new);
        }
        parts.push(part);
        let array_of =
            |part: &Part| part.around_each().map(|(to_array, _)| (part.field, to_array.to_vec()));
        let is_one_array = parts.iter().filter_map(array_of).all_equal();
        ensure(is_one_array, || wrong("incompatible multikey index path".into()))?;
    }
    Ok(parts)
}

/// A part is `[field, type]` or a map of options. Its collation is returned by id.
fn read_part(
    bytes: &[u8],
    index: Option<IndexKind>,
    strictness: Strictness,
) -> Result<(Part, Option<u32>), String> {
    let mut reader = Reader::new(bytes);
    let (field, kind, options) = match (Options::read(&mut reader.clone()), reader.token()) {
        (Ok(options), _) => (options.number("field")?.or(Some(0)), options.text("type")?, options),
        (_, Ok(Token::Array(2..))) => (reader.uint().ok(), reader.text().ok(), Options::NONE),
        _ => return Err("expected a map, or an array of a field number and a type".into()),
    };
    let field = field.ok_or("field id must be an integer")?;
    let kind = kind.and_then(FieldType::named).ok_or("unknown field type")?;
    let order = options.text("sort_order")?.unwrap_or("undef").to_ascii_lowercase();
    strictness.require(|| {
        options.check(PART_OPTIONS)?;
        options.check_nullable_action()?;
        ensure(index == Some(IndexKind::Tree) || order == "undef", || {
            String::from("unordered indexes do not support sort_order")
        })
    })?;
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
    let part = Part {
        field,
        path,
        kind,
        collation: None,
        is_nullable: options.flag("is_nullable")? == Some(true),
        excludes_null: options.flag("exclude_null")? == Some(true),
        is_descending: order == "desc",
        is_hashed: index == Some(IndexKind::Hash),
    };
    Ok((part, collation))
}

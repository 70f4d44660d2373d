//! A tuple of `_space`.

use std::collections::HashSet;

use super::{Options, identifier, system};
use crate::proto::msgpack::{Reader, Token};
use crate::proto::{Code, Error, Result, SpaceId, UserId};
use crate::storage::field::{FieldType, encoding_name};
use crate::storage::tuple::Tuple;

const MAX_ID: SpaceId = SpaceId(i32::MAX as u32 - 1);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Engine {
    Memtx,
    /// In Tarantool its tuples are on disk. Here they are in memory like any others.
    Vinyl,
    /// Shows those tuples of another space that the user may see.
    View {
        source: SpaceId,
    },
    /// Holds no tuples: `blackhole` and `service`.
    Inert,
}

/// How far a change to a space goes.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Scope {
    Replicated,
    /// Logged, but never sent to a peer.
    Local,
    /// Kept in memory only.
    Temporary,
}

#[derive(Debug)]
pub struct FieldDef {
    pub name: String,
    pub kind: FieldType,
    pub is_nullable: bool,
    pub collation: Option<u32>,
    /// Encoded.
    pub default: Option<Vec<u8>>,
}

#[derive(Debug)]
pub struct SpaceDef {
    /// What it was parsed from.
    pub tuple: Tuple,
    pub id: SpaceId,
    pub owner: UserId,
    pub name: String,
    pub engine: Engine,
    pub exact_field_count: Option<u32>,
    pub scope: Scope,
    /// False for a space whose definition is as temporary as its data.
    pub is_recorded: bool,
    pub is_synchronous: bool,
    /// It says `is_sync = false` outright, and so waits for no quorum even with elections on.
    pub is_asynchronous: bool,
    pub fields: Vec<FieldDef>,
    /// A rule of this space that lycosa keeps but cannot enforce.
    unsupported: Option<&'static str>,
    /// Why Tarantool 3 would not create such a space. In a log it may be all the same: the releases differ.
    pub flaw: Option<Error>,
}

impl SpaceDef {
    pub fn parse(tuple: &Tuple) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        reader.array()?;
        let (id, owner) = (SpaceId(reader.uint()?), UserId(reader.uint()?));
        let name = identifier(&mut reader)?;
        if id > MAX_ID {
            return Err(Code::CREATE_SPACE
                .error(format!("Failed to create space '{name}': space id is too big")));
        }
        let engine = match (reader.text()?, system::source_of_view(id)) {
            ("memtx", _) => Engine::Memtx,
            ("sysview", Some(source)) => Engine::View { source },
            ("blackhole" | "service", _) => Engine::Inert,
            ("vinyl", _) => Engine::Vinyl,
            (engine, _) => {
                return Err(
                    Code::NO_SUCH_ENGINE.error(format!("Space engine '{engine}' does not exist"))
                );
            }
        };
        let exact_field_count = Some(reader.uint()?).filter(|count| *count != 0);
        let mut def = Self {
            tuple: tuple.clone(),
            id,
            owner,
            name,
            engine,
            exact_field_count,
            scope: Scope::Replicated,
            is_recorded: true,
            is_synchronous: false,
            is_asynchronous: false,
            fields: Vec::new(),
            unsupported: None,
            flaw: None,
        };
        def.read_options(Options::read(&mut reader)?)?;
        def.read_format(&mut reader)?;
        if exact_field_count.is_some_and(|count: u32| (count as usize) < def.fields.len()) {
            def.flaw = Some(
                def.cannot_create("exact_field_count must be either 0 or >= formatted field count"),
            );
        }
        Ok(def)
    }

    fn read_options(&mut self, options: Options) -> Result<()> {
        let wrong =
            |problem| Code::WRONG_SPACE_OPTIONS.error(format!("Wrong space options: {problem}"));
        let kind = options.text("type").map_err(wrong)?;
        let is_temporary = options.flag("temporary").map_err(wrong)? == Some(true);
        self.scope = match options.number("group_id").map_err(wrong)?.unwrap_or(0) {
            0 | 1 if is_temporary || kind.is_some_and(|kind| kind != "normal") => Scope::Temporary,
            0 => Scope::Replicated,
            1 => Scope::Local,
            group => {
                return Err(Code::NO_SUCH_GROUP
                    .error(format!("Replication group '{group}' does not exist")));
            }
        };
        let is_sync = options.flag("is_sync").map_err(wrong)?;
        (self.is_synchronous, self.is_asynchronous) =
            (is_sync == Some(true), is_sync == Some(false));
        if self.is_synchronous && self.scope == Scope::Local {
            return Err(Code::CREATE_SPACE.error(format!(
                "Failed to create space '{}': local space can't be synchronous",
                self.name
            )));
        }
        if options.flag("view").map_err(wrong)? == Some(true) {
            self.flaw = Some(Error::unsupported("SQL views"));
        }
        self.is_recorded = kind != Some("temporary");
        self.note_constraints(options);
        Ok(())
    }

    fn read_format(&mut self, reader: &mut Reader) -> Result<()> {
        let mut names = HashSet::new();
        for ordinal in 1..=reader.array()? {
            let wrong = |problem: String| {
                Code::WRONG_SPACE_FORMAT
                    .error(format!("Wrong space format field {ordinal}: {problem}"))
            };
            let options = Options::read(reader).map_err(|_| wrong("expected a map".into()))?;
            options.text("name").map_err(wrong)?;
            let name = identifier(
                &mut options.get("name").ok_or_else(|| wrong("field name is missing".into()))?,
            )?;
            let kind = FieldType::named(options.text("type").map_err(wrong)?.unwrap_or("any"));
            let kind = kind.ok_or_else(|| wrong("unknown field type".into()))?;
            let is_nullable = options.flag("is_nullable").map_err(wrong)? == Some(true);
            if !names.insert(name.clone()) {
                return Err(Code::SPACE_FIELD_IS_DUPLICATE
                    .error(format!("Space field '{name}' is duplicate")));
            }
            if options.get("default_func").is_some() {
                self.unsupported = Some("default values from Lua functions");
            }
            let collation = options.number("collation").map_err(wrong)?;
            if collation.is_some()
                && !matches!(kind, FieldType::String | FieldType::Scalar | FieldType::Any)
            {
                self.flaw = Some(wrong(
                    "collation is reasonable only for 'string', 'scalar', and 'any' fields".into(),
                ));
            }
            let action = options.text("nullable_action").map_err(wrong)?;
            if action.is_some_and(|action| action.eq_ignore_ascii_case("none") != is_nullable) {
                self.flaw =
                    Some(wrong("conflicting nullability and nullable action properties".into()));
            }
            let default =
                self.read_default(options, action.is_some(), kind, &format!("{ordinal} ({name})"));
            self.note_constraints(options);
            self.fields.push(FieldDef { name, kind, is_nullable, collation, default });
        }
        Ok(())
    }

    /// In a table that the SQL of Tarantool 2 has made, the same key holds an expression's text.
    fn read_default(
        &mut self,
        options: Options,
        is_from_sql: bool,
        kind: FieldType,
        label: &str,
    ) -> Option<Vec<u8>> {
        let mut value = options.get("default")?;
        match value.peek().ok()? {
            Token::Nil => None,
            Token::Str(_) if is_from_sql => None,
            token if kind.accepts(&token) => value.value().ok().map(<[u8]>::to_vec),
            token => {
                self.flaw = Some(Code::DEFAULT_VALUE_TYPE.error(format!(
                    "Type of the default value does not match tuple field {label} type: expected {kind}, got {}",
                    encoding_name(&token)
                )));
                None
            }
        }
    }

    fn cannot_create(&self, problem: &str) -> Error {
        Code::CREATE_SPACE.error(format!("Failed to create space '{}': {problem}", self.name))
    }

    fn note_constraints(&mut self, options: Options) {
        let has = |name| {
            options.get(name).is_some_and(|value| matches!(value.peek(), Ok(Token::Map(1..))))
        };
        if has("constraint") || has("foreign_key") {
            self.unsupported = Some("constraints and foreign keys");
        }
    }

    /// Why a client can neither define such a space nor write to it, if it cannot.
    pub fn refusal(&self) -> Option<Error> {
        self.unsupported
            .map(|what| Error::unsupported(format_args!("{what} (space '{}')", self.name)))
    }
}

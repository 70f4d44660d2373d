//! A tuple of `_space`.

use itertools::Itertools;

use super::options::{Known, NullableAction, Value};
use super::{
    Constraint, DefaultFunction, ForeignKey, FunctionId, Options, Strictness, ensure, identifier,
    is_too_long, small_number, system,
};
use crate::proto::msgpack::{NIL, Reader, Token};
use crate::proto::{Code, Error, Result, SpaceId, UserId};
use crate::storage::field::{FieldType, encoding_name};
use crate::storage::tuple::Tuple;

const MAX_ID: SpaceId = SpaceId(i32::MAX as u32 - 1);
const MAX_ENGINE_NAME_LEN: usize = 16;

/// The option of the field that holds the time at which a row expires.
pub const EXPIRE_BY: &str = "expire_by";

const SPACE_OPTIONS: &Known = &[
    // Tarantool 3.3 takes any other word for "data-temporary", so that a slip of the pen loses the data.
    ("type", Value::OneOf(&["normal", "data-temporary", "temporary"])),
    ("temporary", Value::Flag),
    ("group_id", Value::Unsigned),
    ("is_sync", Value::Flag),
    ("defer_deletes", Value::Flag),
    ("view", Value::Flag),
    ("sql", Value::Text),
    ("constraint", Value::Map),
    ("foreign_key", Value::Map),
    ("checks", Value::Any),
];
const FIELD_OPTIONS: &Known = &[
    ("name", Value::Text),
    ("type", Value::Text),
    ("is_nullable", Value::Flag),
    ("nullable_action", Value::Text),
    ("collation", Value::Unsigned),
    ("compression", Value::Text),
    ("default_func", Value::Unsigned),
    ("constraint", Value::Map),
    ("foreign_key", Value::Map),
];
/// These are looked at only after the field's name.
const FIELD_WORDS: &Known = &[
    (
        "nullable_action",
        Value::OneOf(&["none", "rollback", "abort", "fail", "ignore", "replace", "default"]),
    ),
    ("compression", Value::OneOf(&["none"])),
];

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
    /// The tuples are kept in memory only.
    Temporary,
}

#[derive(Debug)]
pub struct FieldDef {
    pub name: String,
    pub kind: FieldType,
    pub is_nullable: bool,
    pub collation: Option<u32>,
    pub action: NullableAction,
    /// A decimal of a fixed size has this.
    pub scale: Option<i64>,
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
    /// It is in the local replication group, which a temporary space may be too.
    pub is_local: bool,
    /// False for a space whose definition is as temporary as its data.
    pub is_recorded: bool,
    pub is_synchronous: bool,
    /// It says `is_sync = false` outright, and so waits for no quorum even with elections on.
    pub is_asynchronous: bool,
    pub fields: Vec<FieldDef>,
    /// A row is deleted once the time in this field has come.
    pub expiry_field: Option<u32>,
    pub constraints: Vec<Constraint>,
    pub foreign_keys: Vec<ForeignKey>,
    pub default_functions: Vec<DefaultFunction>,
}

/// Makes an error of a space's name and a problem.
type Refuse = fn(&str, &str) -> Error;

impl SpaceDef {
    pub fn cannot_create(name: &str, problem: &str) -> Error {
        Code::CREATE_SPACE.error(format!("Failed to create space '{name}': {problem}"))
    }

    pub fn cannot_alter(name: &str, problem: &str) -> Error {
        Code::ALTER_SPACE.error(format!("Can't modify space '{name}': {problem}"))
    }

    pub fn parse(tuple: &Tuple) -> Result<Self> {
        Self::read(tuple, Strictness::Log, Self::cannot_create)
    }

    /// Of several faults it reports the one that Tarantool does.
    pub fn read(tuple: &Tuple, strictness: Strictness, refuse: Refuse) -> Result<Self> {
        let mut reader = Reader::new(tuple.bytes());
        reader.array()?;
        let (id, owner) = (small_number(&mut reader, 1), small_number(&mut reader, 2));
        ensure(!is_too_long(&reader), || refuse("", "space name is too long"))?;
        let name = identifier(&mut reader)?;
        let id = SpaceId(id?);
        ensure(id <= MAX_ID, || refuse(&name, "space id is too big"))?;
        strictness.require(|| ensure(id.0 != 0, || refuse(&name, "space id 0 is reserved")))?;
        let (owner, mut engine) = (UserId(owner?), Reader::new(reader.value()?));
        let exact_field_count = Some(small_number(&mut reader, 5)?).filter(|count| *count != 0);
        let is_short = engine.clone().blob()?.len() <= MAX_ENGINE_NAME_LEN;
        ensure(is_short, || refuse(&name, "space engine name is too long"))?;
        let (engine, options) = (identifier(&mut engine)?, Options::read(&mut reader)?);
        let mut def = Self {
            tuple: tuple.clone(),
            id,
            owner,
            name,
            engine: Engine::Memtx,
            exact_field_count,
            scope: Scope::Replicated,
            is_local: false,
            is_recorded: true,
            is_synchronous: false,
            is_asynchronous: false,
            fields: Vec::new(),
            expiry_field: None,
            constraints: Vec::new(),
            foreign_keys: Vec::new(),
            default_functions: Vec::new(),
        };
        for ordinal in 1..=reader.array()? {
            def.read_field(&mut reader, ordinal, strictness)?;
        }
        strictness.require(|| {
            let has_room = exact_field_count.is_none_or(|count| count as usize >= def.fields.len());
            let problem = "exact_field_count must be either 0 or >= formatted field count";
            ensure(has_room, || refuse(&def.name, problem))
        })?;
        def.read_options(options, strictness, refuse)?;
        if let Some(name) = def.fields.iter().map(|field| &field.name).duplicates().next() {
            let text = format!("Space field '{name}' is duplicate");
            return Err(Code::SPACE_FIELD_IS_DUPLICATE.error(text));
        }
        def.engine = match (&*engine, system::source_of_view(id)) {
            ("memtx", _) => Engine::Memtx,
            ("sysview", Some(source)) => Engine::View { source },
            ("blackhole" | "service", _) => Engine::Inert,
            ("vinyl", _) => Engine::Vinyl,
            _ => {
                let text = format!("Space engine '{engine}' does not exist");
                return Err(Code::NO_SUCH_ENGINE.error(text));
            }
        };
        if strictness == Strictness::Log {
            for FieldDef { kind, default, .. } in &mut def.fields {
                default.take_if(|value| !fits(*kind, value) || value == NIL);
            }
        }
        Ok(def)
    }

    fn read_options(
        &mut self,
        options: Options,
        strictness: Strictness,
        refuse: Refuse,
    ) -> Result<()> {
        let wrong =
            |problem| Code::WRONG_SPACE_OPTIONS.error(format!("Wrong space options: {problem}"));
        let kind = options.text("type").map_err(wrong)?.map(str::to_ascii_lowercase);
        let is_temporary = options.flag("temporary").map_err(wrong)?;
        let is_single = kind.is_none() || is_temporary.is_none();
        let check = || {
            options.check(SPACE_OPTIONS)?;
            ensure(is_single, || "only one of 'type' or 'temporary' may be specified".into())
        };
        strictness.require(check).map_err(wrong)?;
        let is_temporary =
            is_temporary == Some(true) || kind.as_ref().is_some_and(|kind| kind != "normal");
        self.is_local = match options.number("group_id").map_err(wrong)?.unwrap_or(0) {
            0 => false,
            1 => true,
            group => {
                let text = format!("Replication group '{group}' does not exist");
                return Err(Code::NO_SUCH_GROUP.error(text));
            }
        };
        self.scope = match (is_temporary, self.is_local) {
            (true, _) => Scope::Temporary,
            (false, true) => Scope::Local,
            (false, false) => Scope::Replicated,
        };
        if options.flag("view").map_err(wrong)? == Some(true) {
            strictness.require(|| match options.text("sql") {
                Ok(None | Some("")) => Err(Code::VIEW_MISSING_SQL
                    .error("Space declared as a view must have SQL statement")),
                _ => Err(Error::unsupported("SQL views")),
            })?;
        }
        let is_sync = options.flag("is_sync").map_err(wrong)?;
        (self.is_synchronous, self.is_asynchronous) =
            (is_sync == Some(true), is_sync == Some(false));
        strictness.require(|| {
            let is_both = self.is_synchronous && self.is_local;
            ensure(!is_both, || refuse(&self.name, "local space can't be synchronous"))
        })?;
        self.is_recorded = kind.as_deref() != Some("temporary");
        self.read_constraints(options, None, strictness).map_err(wrong)
    }

    fn read_field(
        &mut self,
        reader: &mut Reader,
        ordinal: u32,
        strictness: Strictness,
    ) -> Result<()> {
        let wrong = |problem: String| {
            Code::WRONG_SPACE_FORMAT.error(format!("Wrong space format field {ordinal}: {problem}"))
        };
        let options = Options::read(reader).map_err(|_| wrong("expected a map".into()))?;
        strictness.require(|| options.check_values(FIELD_OPTIONS)).map_err(wrong)?;
        let name = options.get("name").filter(|name| name.peek() != Ok(Token::Str(b"")));
        let mut name = name.ok_or_else(|| wrong("field name is missing".into()))?;
        ensure(!is_too_long(&name), || wrong("field name is too long".into()))?;
        let name = identifier(&mut name)?;
        let kind = FieldType::named(options.text("type").map_err(wrong)?.unwrap_or("any"));
        let kind = kind.ok_or_else(|| wrong("unknown field type".into()))?;
        let is_nullable = options.flag("is_nullable").map_err(wrong)? == Some(true);
        // Collation 0 is none at all.
        let collation = options.number("collation").map_err(wrong)?.filter(|id| *id != 0);
        let scale = options.get("scale").and_then(|mut it| super::integer(it.token().ok()?).ok());
        let check = || {
            options.check_values(FIELD_WORDS)?;
            options.check_nullable_action()?;
            let is_text = matches!(kind, FieldType::String | FieldType::Scalar | FieldType::Any);
            ensure(
                is_text || collation.is_none(),
                || "collation is reasonable only for 'string', 'scalar', and 'any' fields",
            )?;
            let needs_scale = matches!(kind, FieldType::FixedDecimal { .. });
            ensure(scale.is_some() || !needs_scale, || "scale is not specified".into())
        };
        strictness.require(check).map_err(wrong)?;
        let mut default = options.get("default").and_then(|mut value| match value.peek().ok()? {
            // In a table that the SQL of Tarantool 2 has made, the same key holds an expression's text.
            text @ Token::Str(_)
                if options.get("nullable_action").is_some() && kind.accepts(&text) =>
            {
                None
            }
            _ => value.value().ok().map(<[u8]>::to_vec),
        });
        let field = ordinal - 1;
        if let Ok(Some(id @ 1..)) = options.number("default_func") {
            let (function, argument) = (FunctionId(id), default.take());
            self.default_functions.push(DefaultFunction { field, function, argument });
        }
        self.read_constraints(options, Some(field), strictness).map_err(wrong)?;
        let expires = self.read_expiry(options, kind);
        strictness.require(|| expires.clone().map(drop)).map_err(wrong)?;
        if expires == Ok(true) {
            self.expiry_field = Some(field);
        }
        self.fields.push(FieldDef {
            name,
            kind,
            is_nullable,
            collation,
            action: options.action(),
            scale,
            default,
        });
        Ok(())
    }

    /// The option is a field's, since Tarantool keeps a field's unknown options and refuses a space's.
    fn read_expiry(&self, options: Options, kind: FieldType) -> Result<bool, String> {
        if options.flag(EXPIRE_BY)? != Some(true) {
            return Ok(false);
        }
        ensure(kind.can_hold_time(), || {
            format!(
                "rows cannot expire by a field of type {kind}; use a datetime, or a number of seconds since 1970"
            )
        })?;
        match self.expiry_field {
            Some(other) => {
                Err(format!("rows expire by field {} already", self.describe_field(other)))
            }
            None => Ok(true),
        }
    }

    /// Checks what a request asks for. Tarantool looks at these last.
    pub fn check_fields(&self, has_collation: impl Fn(u32) -> bool) -> Result<()> {
        for (ordinal, FieldDef { name, kind, collation, default, .. }) in (1..).zip(&self.fields) {
            ensure(collation.is_none_or(&has_collation), || {
                Code::WRONG_COLLATION_OPTIONS
                    .error("Wrong collation options: collation was not found by ID")
            })?;
            if let Some(value) = default.as_ref().filter(|value| !fits(*kind, value)) {
                return Err(Code::DEFAULT_VALUE_TYPE.error(format!(
                    "Type of the default value does not match tuple field {ordinal} ({name}) type: expected {kind}, got {}",
                    encoding_name(&Reader::new(value).peek()?)
                )));
            }
        }
        Ok(())
    }

    fn read_constraints(
        &mut self,
        options: Options,
        field: Option<u32>,
        strictness: Strictness,
    ) -> Result<(), String> {
        let (constraints, keys) =
            (Constraint::read_all(options, field), ForeignKey::read_all(options, self.id, field));
        // Before 2.10 these keys of a field had no meaning, and could hold anything.
        strictness
            .require(|| constraints.as_ref().and(keys.as_ref()).map(drop).map_err(String::clone))?;
        self.constraints.extend(constraints.unwrap_or_default());
        self.foreign_keys.extend(keys.unwrap_or_default());
        Ok(())
    }

    pub fn calls_functions(&self) -> bool {
        !self.constraints.is_empty() || !self.default_functions.is_empty()
    }

    /// Gives the ordinal and the name of a field of the format.
    pub fn describe_field(&self, field: u32) -> String {
        format!("{} ({})", field + 1, self.fields[field as usize].name)
    }
}

fn fits(kind: FieldType, value: &[u8]) -> bool {
    Reader::new(value).peek().is_ok_and(|token| kind.accepts(&token))
}

//! Declaring spaces, indexes, users and grants.
//!
//! A [`Schema`] says what must exist. Declaring it creates what is missing and leaves the rest alone, so
//! an application can do that at every start, on any member.
//!
//! ```
//! use lycosa::Space;
//! use lycosa::schema::{Grant, Part, Schema, SpaceSchema, Type, User};
//!
//! #[derive(serde::Serialize, serde::Deserialize)]
//! struct Spider {
//!     id: Option<u64>,
//!     name: String,
//!     habitats: Vec<String>,
//!     venom: Option<String>,
//! }
//!
//! const SPIDERS: Space<Spider> = Space::new("spiders");
//!
//! let spiders = SpaceSchema::of(SPIDERS)
//!     .primary_key(["id"])
//!     .auto_increment()
//!     .unique_index("name", [Part::new("name").case_insensitive()])
//!     .index("habitat", [Part::path("habitats", "[*]", Type::String)]);
//! let guide = User::new("guide").password("secret").grant(Grant::read(SPIDERS));
//! let schema = Schema::new().space(spiders).user(guide);
//! ```
//!
//! | Found | Done |
//! |---|---|
//! | A space, index, user or grant is missing | It is created |
//! | A space lacks some of the declared fields | They are added at its end; its rows must fit them |
//! | A required field is declared optional | It becomes optional, in its indexes too |
//! | An optional field is declared required | Nothing, but in a migration |
//! | A space's rows do not expire, and are declared to | They do from now on |
//! | A space has more fields or indexes, an expiry, or a user more rights, than declared | Nothing |
//! | A user has another password | It is changed |
//! | A field's type, an index, the expiry field or a space's kind differs | [`ErrorKind::SchemaMismatch`](crate::ErrorKind::SchemaMismatch), before anything is written |
//!
//! To change or remove something, use [`Handle::once`](crate::Handle::once).

mod credentials;
mod evolve;
mod existing;
mod migration;
mod plan;
mod reflect;
mod sharding;
mod vshard;

use serde::de::DeserializeOwned;

use super::{Error, Space};
use crate::config::Secret;
use crate::storage::FieldType;
use crate::storage::schema::{Privileges, Scope};

pub(crate) use credentials::Declared;
pub(crate) use existing::Existing;
pub(crate) use migration::{Migration, Postponed, by_position};
pub(crate) use plan::carry_out;

/// The spaces and users that must exist.
#[derive(Debug, Default, Clone)]
#[must_use]
pub struct Schema {
    spaces: Vec<SpaceSchema>,
    users: Vec<User>,
}

impl Schema {
    /// Gives an empty schema.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a space.
    pub fn space(mut self, space: SpaceSchema) -> Self {
        self.spaces.push(space);
        self
    }

    /// Adds a user. Its grants may name the spaces of this schema.
    pub fn user(mut self, user: User) -> Self {
        self.users.push(user);
        self
    }
}

/// The type of a field.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Type {
    /// Any value. It cannot be indexed.
    Any,
    /// An integer that is not negative.
    Unsigned,
    /// Any integer.
    Integer,
    /// An integer, a float or a decimal.
    Number,
    /// An `f64`.
    Double,
    /// Text.
    String,
    /// Bytes, as `serde_bytes` writes them.
    Varbinary,
    /// A `bool`.
    Boolean,
    /// Any value but an array or a map.
    Scalar,
    /// A decimal number; see [`values`](crate::values).
    Decimal,
    /// A UUID; see [`values`](crate::values).
    Uuid,
    /// A moment; see [`values`](crate::values). Tarantool 2.6 does not know it.
    Datetime,
    /// A sequence or a Rust tuple.
    Array,
    /// A map or a struct.
    Map,
}

impl Type {
    fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Debug, Clone)]
struct Field {
    name: String,
    kind: FieldType,
    is_nullable: bool,
}

impl Field {
    fn new(name: &str, kind: Type, is_nullable: bool) -> Self {
        let kind = FieldType::named(&kind.name()).expect("each type has Tarantool's name");
        Self { name: name.to_owned(), kind, is_nullable }
    }
}

#[derive(Debug, Clone)]
struct IndexSchema {
    name: String,
    is_unique: bool,
    parts: Vec<Part>,
}

/// A space, with its fields and its indexes.
#[derive(Debug, Clone)]
#[must_use]
pub struct SpaceSchema {
    name: String,
    scope: Scope,
    fields: Vec<Field>,
    /// The fields are a struct's, and so go by name.
    is_reflected: bool,
    /// Declaring the space reports this.
    mistake: Option<Error>,
    primary: Option<IndexSchema>,
    secondaries: Vec<IndexSchema>,
    has_sequence: bool,
    /// `None` leaves it to whether elections are on.
    is_synchronous: Option<bool>,
    /// An empty one stands for the primary key.
    sharding_key: Option<Vec<String>>,
    expiry_field: Option<String>,
}

impl SpaceSchema {
    /// A space with the fields of the struct `T`, under the names that serde gives them. It needs a
    /// [`primary_key`](Self::primary_key). A later version of the struct may have new fields anywhere.
    ///
    /// | A field that is | Has the type |
    /// |---|---|
    /// | `bool`, an unsigned or a signed integer, `f64`, `f32` | `Boolean`, `Unsigned`, `Integer`, `Double`, `Number` |
    /// | Text, or an enum whose variants hold nothing | `String` |
    /// | Bytes, as `serde_bytes` writes them | `Varbinary` |
    /// | One of the [UUIDs, times and decimals](crate::values) | `Uuid`, `Datetime`, `Decimal` |
    /// | A sequence or a Rust tuple; a map or a struct | `Array`; `Map` |
    /// | A newtype or an `Option` | That of its content |
    /// | Anything else | `Any` |
    ///
    /// A field is optional if it is an `Option` or has `#[serde(default)]`, unless it is in the primary key. A default
    /// cannot be seen after a required field whose type takes no made-up value, such as a tagged enum.
    /// [`field`](Self::field) and [`optional`](Self::optional) overrule what is found.
    pub fn of<T: DeserializeOwned>(space: Space<T>) -> Self {
        match reflect::fields_of::<T>() {
            Ok(fields) => Self { fields, is_reflected: true, ..Self::new(space) },
            Err(mistake) => Self { mistake: Some(mistake), ..Self::new(space) },
        }
    }

    /// A space whose fields are yet to be listed, in their order. It takes a name or a [`Space`], and needs a
    /// [`primary_key`](Self::primary_key).
    pub fn new(space: impl AsRef<str>) -> Self {
        Self {
            name: space.as_ref().to_owned(),
            scope: Scope::Replicated,
            fields: Vec::new(),
            is_reflected: false,
            mistake: None,
            primary: None,
            secondaries: Vec::new(),
            has_sequence: false,
            is_synchronous: None,
            sharding_key: None,
            expiry_field: None,
        }
    }

    /// Adds a field that every row has.
    pub fn field(self, name: &str, kind: Type) -> Self {
        self.with(Field::new(name, kind, false))
    }

    /// Adds a field that may be `None`, or at the end of a row absent.
    pub fn optional(self, name: &str, kind: Type) -> Self {
        self.with(Field::new(name, kind, true))
    }

    fn with(mut self, field: Field) -> Self {
        match self.fields.iter_mut().find(|found| self.is_reflected && found.name == field.name) {
            Some(found) => *found = field,
            None => self.fields.push(field),
        }
        self
    }

    /// The fields that tell one row from another.
    pub fn primary_key(self, parts: impl IntoIterator<Item = impl Into<Part>>) -> Self {
        Self { primary: Some(IndexSchema::new("primary", true, parts)), ..self }
    }

    /// Adds an index in which keys may repeat.
    pub fn index(mut self, name: &str, parts: impl IntoIterator<Item = impl Into<Part>>) -> Self {
        self.secondaries.push(IndexSchema::new(name, false, parts));
        self
    }

    /// Adds an index in which no two rows have the same key, unless a part of it is `None`.
    pub fn unique_index(
        mut self,
        name: &str,
        parts: impl IntoIterator<Item = impl Into<Part>>,
    ) -> Self {
        self.secondaries.push(IndexSchema::new(name, true, parts));
        self
    }

    /// A row that is written with `None` in the first part of its primary key gets the next number from 1 on.
    pub fn auto_increment(self) -> Self {
        Self { has_sequence: true, ..self }
    }

    /// Each row is deleted at the time in this field: a datetime, or a number of seconds since 1970. A row with `None`
    /// there stays. The space gets an index on the field, unless one starts with it.
    pub fn expire_by(self, field: &str) -> Self {
        Self { expiry_field: Some(field.to_owned()), ..self }
    }

    /// Rows with the same values of these fields are on the same replica set of a cluster. With none, that is the primary key,
    /// as for any space that is declared through a router. The space gets a last field `bucket_id` with an index, unless it
    /// has them. A router fills that in.
    pub fn shard_by<'a>(self, fields: impl IntoIterator<Item = &'a str>) -> Self {
        Self { sharding_key: Some(fields.into_iter().map(str::to_owned).collect()), ..self }
    }

    /// A write here is answered, and shown to readers, only once a quorum of the members has it. That
    /// needs a leader: set `election_mode`, or [`promote`](crate::Handle::promote) a node.
    pub fn synchronous(self) -> Self {
        Self { is_synchronous: Some(true), ..self }
    }

    /// A write here waits for no quorum even with elections on, and so may be lost with its leader.
    pub fn asynchronous(self) -> Self {
        Self { is_synchronous: Some(false), ..self }
    }

    /// Each node has rows of its own here, which it logs but does not replicate, and may write even
    /// while it is read-only.
    pub fn local(self) -> Self {
        Self { scope: Scope::Local, ..self }
    }

    /// This is like [`local`](Self::local), but the rows are not logged, and go when their node stops.
    pub fn temporary(self) -> Self {
        Self { scope: Scope::Temporary, ..self }
    }
}

impl IndexSchema {
    fn new(name: &str, is_unique: bool, parts: impl IntoIterator<Item = impl Into<Part>>) -> Self {
        Self {
            name: name.to_owned(),
            is_unique,
            parts: parts.into_iter().map(Into::into).collect(),
        }
    }
}

/// One part of an index's key. A field's name converts to one.
#[derive(Debug, Clone)]
#[must_use]
pub struct Part {
    field: String,
    path: Option<(String, Type)>,
    collation: Option<String>,
}

impl Part {
    /// A whole field.
    pub fn new(field: &str) -> Self {
        Self { field: field.to_owned(), path: None, collation: None }
    }

    /// A value within a field: `"address.city"`, or `"[*]"` for an entry for each item of an array.
    pub fn path(field: &str, path: &str, kind: Type) -> Self {
        Self { path: Some((path.to_owned(), kind)), ..Self::new(field) }
    }

    /// Orders text by a collation of `_collation`, not by its bytes.
    pub fn collation(self, name: &str) -> Self {
        Self { collation: Some(name.to_owned()), ..self }
    }

    /// Uses the collation `unicode_ci`, which ignores case and accents.
    pub fn case_insensitive(self) -> Self {
        self.collation("unicode_ci")
    }
}

impl From<&str> for Part {
    fn from(field: &str) -> Self {
        Self::new(field)
    }
}

/// A user who can log in over a socket. `guest` and `admin` exist already, and can be named too.
#[derive(Debug, Clone)]
#[must_use]
pub struct User {
    name: String,
    password: Option<Secret>,
    grants: Vec<Grant>,
}

impl User {
    /// Gives a user with no rights, who cannot log in without a password.
    pub fn new(name: &str) -> Self {
        Self { name: name.to_owned(), password: None, grants: Vec::new() }
    }

    /// Only its hash is stored.
    pub fn password(self, password: impl Into<String>) -> Self {
        Self { password: Some(Secret::new(password)), ..self }
    }

    /// Adds a right.
    pub fn grant(mut self, grant: Grant) -> Self {
        self.grants.push(grant);
        self
    }
}

/// A right of a [`User`].
#[derive(Debug, Clone)]
pub struct Grant {
    subject: Subject,
    privileges: Privileges,
}

#[derive(Debug, Clone)]
enum Subject {
    Space(String),
    Function { name: String, is_setuid: bool },
    Role(String),
}

impl Grant {
    /// To read a space.
    pub fn read(space: impl AsRef<str>) -> Self {
        Self { subject: Subject::Space(space.as_ref().to_owned()), privileges: Privileges::READ }
    }

    /// To read and write a space.
    pub fn read_write(space: impl AsRef<str>) -> Self {
        Self { privileges: Privileges::READ | Privileges::WRITE, ..Self::read(space) }
    }

    /// Allows calling a [procedure](crate::Builder::procedure), or a function such as `box.info`. It runs with the
    /// caller's own rights.
    pub fn call(procedure: &str) -> Self {
        Self {
            subject: Subject::Function { name: procedure.to_owned(), is_setuid: false },
            privileges: Privileges::EXECUTE,
        }
    }

    /// The rights of a role: `replication` for replicas and change streams, or `super` for all.
    pub fn role(name: &str) -> Self {
        Self { subject: Subject::Role(name.to_owned()), privileges: Privileges::EXECUTE }
    }
}

//! What a sharded space has beside what its declaration names.

use super::plan::{Plan, mismatch};
use super::{Field, IndexSchema, SpaceSchema, Type};
use crate::proto::SpaceId;
use crate::proto::msgpack::{self, Token};
use crate::sharding::schema::SHARDING_KEYS;
use crate::storage::Tuple;
use crate::storage::buckets::ShardIndex;
use crate::storage::schema::{Scope, SpaceDef, system};
use crate::typed::{Error, ErrorKind, Result};

impl Plan {
    /// Gives the declaration with the bucket's field and index, if it is of a sharded space.
    pub(super) fn with_bucket(&self, space: &SpaceSchema) -> Result<Option<SpaceSchema>> {
        let by_itself = space.sharding_key.as_ref().map(|_| ShardIndex::DEFAULT_NAME);
        let name = self.existing.shard_index.as_deref().or(by_itself);
        let is_lacking = |name: &&str| space.secondaries.iter().all(|index| index.name != *name);
        let Some(name) = name.filter(is_lacking).filter(|_| space.scope == Scope::Replicated)
        else {
            return Ok(None);
        };
        let mut space = space.clone();
        if space.fields.iter().all(|field| field.name != name) {
            let found =
                self.existing.named(system::SPACE, &space.name).map(SpaceDef::parse).transpose()?;
            // Fields that are declared later come after it.
            let position = found.map(|def| def.fields.iter().position(|field| field.name == name));
            let field = Field::new(name, Type::Unsigned, false);
            match position {
                None => space.fields.push(field),
                Some(Some(at)) if at <= space.fields.len() => space.fields.insert(at, field),
                Some(_) => return Ok(None),
            }
        }
        space.secondaries.insert(0, IndexSchema::new(name, false, [name]));
        Ok(Some(space))
    }

    /// This comes before the space's indexes, so that no row can be placed by another key.
    pub(super) fn sharding_key(&mut self, space: &SpaceSchema, id: SpaceId) -> Result<()> {
        let Some(key) = space.sharding_key.as_ref().filter(|key| !key.is_empty()) else {
            return Ok(());
        };
        if let Some(name) =
            key.iter().find(|name| space.fields.iter().all(|field| field.name != **name))
        {
            let problem =
                format!("the sharding key names the field '{name}', which is not declared");
            return Err(Error::new(ErrorKind::Invalid, problem));
        }
        let is_its = |row: &&Tuple| row.field(0) == Token::Str(space.name.as_bytes());
        let found =
            self.existing.sharding_keys().and_then(|keys| self.existing.of(keys).find(is_its));
        let found =
            found.and_then(|row| msgpack::deserialize::<(String, Vec<String>)>(row.bytes()).ok());
        let primary = space.primary.iter().flat_map(|index| &index.parts).map(|part| &part.field);
        match found {
            Some((_, found)) if found == *key => return Ok(()),
            Some((_, found)) => return Err(mismatch(format!("its sharding key is {found:?}"))),
            None if primary.clone().eq(key) => return Ok(()),
            None if self.existing.about(system::INDEX, id.0).next().is_some() => {
                return Err(mismatch("it is sharded by its primary key".into()));
            }
            None if !key.iter().all(|name| primary.clone().any(|it| it == name)) => {
                let problem = "its primary key would be unique only within each replica set; make the sharding key a part of it";
                return Err(Error::new(ErrorKind::Invalid, problem));
            }
            None => {}
        }
        if self.existing.sharding_keys().is_none() {
            let keys = SpaceSchema::new(SHARDING_KEYS).field("space_name", Type::String);
            let primary = Some(IndexSchema::new("space_name", true, ["space_name"]));
            self.plain_space(&SpaceSchema { primary, ..keys.field("sharding_key", Type::Array) })?;
        }
        let keys = self.existing.sharding_keys().expect("it has just been planned");
        self.insert(keys, (&space.name, key)).map(drop)
    }
}

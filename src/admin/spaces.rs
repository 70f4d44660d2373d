//! Creating, altering, renaming, emptying and dropping spaces, by writes to the system spaces.

use itertools::Itertools;

use super::alteration::{Alteration, Plan};
use super::batches::{STREAM, put_write};
use super::definition::{Definition, if_allowed};
use super::tuples::writing;
use super::{Session, Target, invalid};
use crate::proto::msgpack::{self, EMPTY_ARRAY, Encode};
use crate::proto::{self, Code, Dml, Header, IndexId, Kind, Query, SpaceId};
use crate::sharding::placement::with_field;
use crate::sharding::schema::{Kind as SchemaKind, SHARDING_KEYS};
use crate::storage::schema::{IndexKind, system};
use crate::storage::{Database, FieldType, buckets};
use crate::typed::schema::{Existing, Schema, SpaceSchema};
use crate::typed::{Error, ErrorKind, Result};

/// A change is planned again this often if another one comes in between.
const MAX_TRIES: usize = 20;
const FUNCTIONAL_INDEXES: SpaceId = SpaceId(372);
/// The rows of `_space` and of `_sequence` have their names here.
const NAME_FIELD: u32 = 2;

/// What is to be done to a space.
#[derive(Debug, Clone, Copy)]
pub enum SpaceChange<'a> {
    /// Its fields and options change.
    Alter(&'a Alteration),
    /// It gets this name.
    Rename(&'a str),
    /// It loses its tuples.
    Truncate,
    /// It loses the secondary index with this name.
    DropIndex(&'a str),
    /// It goes, with its indexes, its sequence and the rights on it.
    Drop,
}

pub(super) fn replace(space: SpaceId, row: Vec<u8>) -> Dml<'static> {
    Dml { space, write: writing(row, true) }
}

pub(super) fn insert(space: SpaceId, row: impl serde::Serialize) -> Dml<'static> {
    Dml { space, write: writing(msgpack::serialize(&row), false) }
}

fn delete(space: SpaceId, key: impl serde::Serialize) -> Dml<'static> {
    Dml::delete(space, msgpack::serialize(&key).into())
}

impl Target {
    /// Creates the space. If there is one of that name, it only checks that that has all of `space`.
    pub async fn create_space(&self, name: &str, space: SpaceSchema) -> Result<()> {
        let (client, schema) = (self.writer().await?, Schema::new().space(space));
        let mut session = self.open().await?;
        let found = match session.definition(name).await {
            Err(error) if error.kind() == ErrorKind::NoSuchSpace => None,
            // Without a primary key it has no tuples: its creation was cut short.
            found => Some(found?).filter(|found| !found.indexes.is_empty()),
        };
        if found.is_none() {
            return client.declare(&schema).await;
        }
        let difference = match schema.plan(&session.existing(self.address.user()).await?) {
            Ok(writes) if writes.is_empty() => return Ok(()),
            Ok(_) => "it lacks some of what is asked for".into(),
            // The remedy after the semicolon is for a program.
            Err(error) if error.kind() == ErrorKind::SchemaMismatch => {
                error.to_string().split("; ").next().unwrap_or_default().to_owned()
            }
            Err(error) => return Err(error),
        };
        Err(Error::new(
            ErrorKind::SchemaMismatch,
            format!(
                "the space {name:?} exists and differs: {difference}; see it with `lycosa describe`, and change it with `lycosa alter-space`"
            ),
        ))
    }

    /// System spaces, and those of sharding, are refused.
    pub async fn change_space(&self, name: &str, change: SpaceChange<'_>) -> Result<()> {
        let (mut session, mut tries) = (self.open().await?, 0);
        loop {
            let version = session.control(Kind::PING, None).await?.header.schema_version;
            let space = session.own_space(name).await?;
            let is_lycosa = session.remote.ballot().await?.is_lycosa;
            // Within a transaction, checking the tuples or building an index would hold up the node.
            let mut is_quick = !matches!(change, SpaceChange::Alter(_) | SpaceChange::Truncate);
            let writes = match change {
                SpaceChange::Alter(alteration) => {
                    let Plan { widening, writes } =
                        session.plan_alteration(&space, alteration).await?;
                    is_quick = !widening.is_empty();
                    widening.into_iter().chain(writes).collect()
                }
                SpaceChange::Rename(new) => session.plan_renaming(&space, new).await?,
                SpaceChange::Truncate => vec![Database::truncation(space.def.id)],
                SpaceChange::DropIndex(index) => plan_index_removal(&space, index)?,
                SpaceChange::Drop if is_lycosa => {
                    session.plan_removal(&space, self.address.user()).await?
                }
                // Tarantool takes no transaction from a client unless it is set up for that, and knows its own dependents.
                SpaceChange::Drop => {
                    let (code, name) = ("box.space[...]:drop()", msgpack::serialize(&[name]));
                    session.ask(Kind::EVAL, |out| proto::encode_eval(code, &name, out)).await?;
                    return Ok(());
                }
            };
            tries += 1;
            match session.carry_out(&writes, version, is_lycosa && is_quick).await {
                Err(error) if is_overtaken(&error) && tries < MAX_TRIES => {}
                Err(error) if error.is(Code::FIELD_MISSING) || error.is(Code::FIELD_TYPE) => {
                    return Err(invalid(format!(
                        "{error}; each tuple must fit the new format, so correct the tuples, or add a field as optional, with a ? after its type, and fill it in first"
                    )));
                }
                outcome => return outcome,
            }
        }
    }
}

fn is_overtaken(error: &Error) -> bool {
    error.is(Code::WRONG_SCHEMA_VERSION) || error.is(Code::TRANSACTION_CONFLICT)
}

fn plan_index_removal(space: &Definition, name: &str) -> Result<Vec<Dml<'static>>> {
    let mut indexes = space.indexes.iter().map(|(index, _)| index);
    let Some(index) = indexes.clone().find(|index| index.name == name) else {
        let names = indexes.by_ref().map(|index| &index.name).join(", ");
        let problem = format!("there is no index {name:?}; the indexes are {names}");
        return Err(Error::new(ErrorKind::NoSuchIndex, problem));
    };
    if index.id == IndexId::PRIMARY {
        return Err(invalid(
            "that is the primary index, which holds the tuples; use `lycosa drop-space`",
        ));
    }
    if space.shard_index.as_deref() == Some(name) {
        return Err(invalid(
            "the cluster finds each bucket's tuples by that index, so it must stay",
        ));
    }
    let tables = index.function.map(|_| FUNCTIONAL_INDEXES).into_iter().chain([system::INDEX]);
    Ok(tables.map(|table| delete(table, (space.def.id, index.id.0))).collect())
}

impl Session {
    async fn own_space(&mut self, name: &str) -> Result<Definition> {
        let space = self.definition(name).await?;
        match system::contains(space.def.id) || SchemaKind::has_table(name) || name == buckets::NAME
        {
            true => {
                Err(invalid(format!("{name:?} is a system space, which this command leaves alone")))
            }
            false => Ok(space),
        }
    }

    /// How many tuples a truncation or a drop would delete. It is `None` if this user cannot tell.
    pub async fn rows_at_stake(&mut self, name: &str) -> Result<Option<u64>> {
        self.own_space(name).await?;
        Ok(self.describe(name).await?.rows)
    }

    async fn existing(&mut self, user: &str) -> Result<Existing> {
        let mut tuples = Existing::SPACES.map(|_| Vec::new());
        for (space, rows) in Existing::SPACES.into_iter().zip(&mut tuples) {
            *rows = if_allowed(self.system_rows(space, None).await)?.unwrap_or_default();
        }
        let ballot = self.remote.ballot().await?;
        let mut existing = Existing::new(user, ballot.id_among_masters, tuples)?;
        if let Some(keys) = existing.sharding_keys() {
            existing.add(keys, self.system_rows(keys, None).await?);
        }
        existing.shard_index = ballot.shard_index;
        Ok(existing)
    }

    async fn plan_alteration(
        &mut self,
        space: &Definition,
        alteration: &Alteration,
    ) -> Result<Plan> {
        let key = self.sharding_key(&space.def.name).await?.unwrap_or_default();
        if let Some((name, _)) = alteration.renamed.iter().find(|(name, _)| key.contains(name)) {
            return Err(invalid(format!(
                "the sharding key names the field {name:?}, so it keeps its name"
            )));
        }
        let mut plan = alteration.plan(space)?;
        if !plan.widening.is_empty()
            && !self
                .select((&space.def.name, None), Some(Query::ALL), EMPTY_ARRAY, 1)
                .await?
                .is_empty()
        {
            return Err(invalid(
                "an indexed field gets a type of another kind only while the space is empty; export the space as CSV, truncate it, alter it, and import the file",
            ));
        }
        if alteration.adds_sequence && !matches!(space.sequence, Some(Some(_))) {
            plan.writes.extend(self.plan_sequence(space).await?);
        }
        Ok(plan)
    }

    async fn plan_sequence(&mut self, space: &Definition) -> Result<[Dml<'static>; 2]> {
        let part = space.primary_part();
        let part = part
            .filter(|it| FieldType::Integer.contains(it.kind) && it.path.is_empty())
            .ok_or_else(|| {
                invalid("--auto-increment needs a key that starts with an unsigned or an integer")
            })?;
        // Tarantool would start at 1 whatever keys there are.
        let last = match space.indexes[0].0.kind {
            IndexKind::Tree => {
                self.select((&space.def.name, None), Some(Query::LE), EMPTY_ARRAY, 1).await?.pop()
            }
            _ => None,
        };
        let last = last.and_then(|tuple| msgpack::seek(&tuple, part.field)?.uint::<i64>().ok());
        let start = last.unwrap_or(0).saturating_add(1);

        let (master, taken) = (
            self.remote.ballot().await?.id_among_masters,
            self.system_rows(system::SEQUENCE, None).await?,
        );
        let first = taken
            .iter()
            .filter_map(|row| msgpack::seek(row.bytes(), 0)?.uint::<u32>().ok())
            .max()
            .unwrap_or(0)
            + 1;
        let id = (first..).find(|id| master.is_none_or(|master| master.owns(*id))).unwrap_or(first);
        let name = sequence_name(&space.def.name);
        Ok([
            insert(system::SEQUENCE, (id, space.def.owner, name, 1, 1, i64::MAX, start, 0, false)),
            insert(system::SPACE_SEQUENCE, (space.def.id, id, true, part.field, "")),
        ])
    }

    async fn plan_renaming(&mut self, space: &Definition, new: &str) -> Result<Vec<Dml<'static>>> {
        if self.space_id(new).await.is_ok() {
            return Err(invalid(format!(
                "there is a space {new:?} already; drop or rename that first"
            )));
        }
        let renamed = |row: &[u8], name: &str| with_field(row, NAME_FIELD, Vec::new().str(name));
        let mut writes = vec![replace(system::SPACE, renamed(space.def.tuple.bytes(), new))];
        // A later space of the old name would otherwise share the sequence.
        for binding in space.sequence.iter().flatten().filter(|binding| binding.is_generated) {
            let rows = self.system_rows(system::SEQUENCE, Some(binding.sequence.0)).await?;
            let rows = rows.iter().map(|row| renamed(row.bytes(), &sequence_name(new)));
            writes.extend(rows.map(|row| replace(system::SEQUENCE, row)));
        }
        if let Some((keys, key)) = self.own_sharding_key(space).await? {
            writes.extend([delete(keys, [&space.def.name]), insert(keys, (new, key))]);
        }
        Ok(writes)
    }

    async fn plan_removal(&mut self, space: &Definition, user: &str) -> Result<Vec<Dml<'static>>> {
        let functional = space.indexes.iter().filter(|(index, _)| index.function.is_some());
        let mut writes = functional
            .map(|(index, _)| delete(FUNCTIONAL_INDEXES, (space.def.id, index.id.0)))
            .collect_vec();
        writes.extend(self.existing(user).await?.removal_of(&space.def.name)?);
        let key = self.own_sharding_key(space).await?;
        writes.extend(key.map(|(keys, _)| delete(keys, [&space.def.name])));
        Ok(writes)
    }

    /// Gives `_ddl_sharding_key` and its entry for the space, unless the server is a router, which sees to that itself.
    async fn own_sharding_key(
        &mut self,
        space: &Definition,
    ) -> Result<Option<(SpaceId, Vec<String>)>> {
        match self.sharding_key(&space.def.name).await?.filter(|_| space.shard_index.is_none()) {
            Some(key) => Ok(Some((self.space_id(SHARDING_KEYS).await?, key))),
            None => Ok(None),
        }
    }

    /// The first write is refused unless the schema is still at `version`, for which the writes were planned.
    async fn carry_out(&mut self, writes: &[Dml<'_>], version: u64, is_atomic: bool) -> Result<()> {
        let stream = is_atomic.then_some(STREAM);
        if is_atomic {
            self.control(Kind::BEGIN, stream).await?;
        }
        for (at, dml) in writes.iter().enumerate() {
            let (schema_version, mut request) = (if at == 0 { version } else { 0 }, Vec::new());
            put_write(dml, Header { schema_version, stream, ..Header::default() }, &mut request);
            if let Err(error) = self.exchange(request, 1).await {
                if is_atomic {
                    _ = self.control(Kind::ROLLBACK, stream).await;
                }
                return Err(error);
            }
        }
        if is_atomic { self.control(Kind::COMMIT, stream).await.map(drop) } else { Ok(()) }
    }
}

fn sequence_name(space: &str) -> String {
    format!("{space}_seq")
}

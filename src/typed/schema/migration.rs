//! Running a migration once, with declarations anywhere among its writes.
//!
//! A Tarantool follower lets only the first write of a transaction alter a space that has rows. So what a migration
//! declares later is checked against its rows before the commit, and made right after that. The commit records what is
//! left to make, so that any leader can finish it.

use std::sync::Arc;

use serde_bytes::ByteBuf;

use super::evolve::FORMAT_FIELD;
use super::existing::{Existing, field_at, number, with_field};
use super::plan::{Plan, Purpose, mismatch};
use super::{Schema, SpaceSchema};
use crate::proto::msgpack::{self, Encode, Reader, encoded};
use crate::proto::{Code, Dml, SpaceId, Write};
use crate::storage::Tuple;
use crate::storage::schema::{SpaceDef, system};
use crate::typed::{Error, Result, Transaction, codec};

/// The declarations that must wait for the migration's commit.
#[derive(Default)]
pub struct Postponed {
    spaces: Vec<SpaceSchema>,
    /// These are the definitions that those spaces will have.
    defs: Vec<Arc<SpaceDef>>,
}

impl Postponed {
    pub fn def_of(&self, space: SpaceId) -> Option<&Arc<SpaceDef>> {
        self.defs.iter().rfind(|def| def.id == space)
    }

    /// The migration has dropped this index, or with `None` the space.
    pub fn forget(&mut self, space: &str, index: Option<&str>) {
        self.spaces.retain(|it| it.name != space || index.is_some());
        self.defs.retain(|it| it.name != space || index.is_some());
        for space in self.spaces.iter_mut().filter(|it| it.name == space) {
            space.secondaries.retain(|it| Some(it.name.as_str()) != index);
        }
    }
}

/// Gives the operations with a position for each name of `future` that the space does not have yet.
pub fn by_position(list: &[u8], present: &SpaceDef, future: &SpaceDef) -> Vec<u8> {
    let mut out = Vec::new();
    out.array(msgpack::items(list).count());
    for operation in msgpack::items(list) {
        out.array(msgpack::items(operation).count());
        for (at, item) in msgpack::items(operation).enumerate() {
            let name = Reader::new(item).text().ok().filter(|_| at == 1);
            match future.fields.iter().position(|field| Some(field.name.as_str()) == name) {
                Some(position) if position >= present.fields.len() => out.uint(position as u64),
                _ => out.raw(item),
            };
        }
    }
    out
}

/// A migration's name, as the keys of `_schema` have it.
#[derive(Clone)]
pub struct Migration {
    /// This is the key of Tarantool's `box.once`.
    committed: String,
    unfinished: String,
}

/// This is a space's name, `_space` or `_index`, and the tuple that is to be there.
type Definition = (String, SpaceId, ByteBuf);

impl Migration {
    pub fn named(name: &str) -> Self {
        Self { committed: format!("once{name}"), unfinished: format!("unfinished_once{name}") }
    }

    pub fn has_committed(&self, existing: &Existing) -> bool {
        existing.named(system::SCHEMA, &self.committed).is_some()
    }

    /// Gives the writes that are left after its commit, each for a transaction of its own.
    pub fn remainder(&self, existing: &Existing) -> Result<Vec<Dml<'static>>> {
        let Some(record) = existing.named(system::SCHEMA, &self.unfinished) else {
            return Ok(Vec::new());
        };
        let (_, definitions): (String, Vec<Definition>) = codec::decode_value(record.bytes())?;
        let mut plan = Plan::new(existing.clone());
        for (space, list, tuple) in definitions {
            plan.resume(&space, list, &Tuple::new(&tuple))?;
        }
        plan.writes
            .push(Dml::delete(system::SCHEMA, encoded(|out| out.array(1).str(&self.unfinished))));
        Ok(plan.writes)
    }

    pub fn run<R>(
        &self,
        transaction: &mut Transaction,
        work: impl FnOnce(&mut Transaction) -> Result<R>,
    ) -> Result<R> {
        transaction.1 = Some(Box::default());
        let result = work(transaction)?;
        let spaces = transaction.1.take().map(|it| it.spaces).unwrap_or_default();
        let tuples = transaction.check_postponed(&Schema { spaces, ..Schema::default() })?;
        let insert = |tuple: Vec<u8>| Dml {
            space: system::SCHEMA,
            write: Write::Insert { tuple: tuple.into() },
        };
        transaction.carry_out([insert(msgpack::serialize(&(&self.committed,)))])?;
        if !tuples.is_empty() {
            transaction.carry_out([insert(msgpack::serialize(&(&self.unfinished, tuples)))])?;
        }
        Ok(result)
    }
}

impl Plan {
    /// Plans a definition that a migration has left. What others have declared or dropped since then stays so.
    fn resume(&mut self, name: &str, list: SpaceId, tuple: &Tuple) -> Result<()> {
        let space = self.existing.named(system::SPACE, name);
        let Some(space) = space.filter(|space| number(space, 0) == number(tuple, 0)) else {
            return Ok(());
        };
        let def = SpaceDef::parse(space)?;
        let (old, new) = if list == system::INDEX {
            let (old, id) = self.place_of_index(def.id, Some(index_name(tuple)?));
            (old.cloned(), with_field(tuple, 1, Vec::new().uint(id)))
        } else {
            let own = SpaceDef::parse(tuple)?.fields;
            if let Some((found, own)) = def.fields.iter().zip(&own).find(|(a, b)| a.name != b.name)
            {
                let (found, own) = (&found.name, &own.name);
                return Err(mismatch(format!(
                    "space '{name}' has got the field '{found}' in the place of '{own}'"
                )));
            }
            let [own_format, found] =
                [tuple, space].map(|it| msgpack::items(field_at(it, FORMAT_FIELD)));
            let fields = Vec::from_iter(own_format.chain(found.skip(own.len())));
            let format: Vec<u8> = encoded(|out| out.array(fields.len()).raw(&fields.concat()));
            (Some(space.clone()), with_field(tuple, FORMAT_FIELD, &format))
        };
        if old.as_ref().is_none_or(|old| old.bytes() != new.bytes()) {
            self.put(list, old.as_ref(), new);
        }
        Ok(())
    }
}

fn index_name(tuple: &Tuple) -> Result<&[u8]> {
    codec::decode_value::<&str>(field_at(tuple, 2)).map(str::as_bytes)
}

/// The space that a planned write alters.
fn subject(dml: &Dml) -> Option<SpaceId> {
    let (Write::Insert { tuple: start }
    | Write::Replace { tuple: start }
    | Write::Update { key: start, .. }) = &dml.write
    else {
        return None;
    };
    let id = msgpack::seek(start, 0)?.uint().ok()?;
    matches!(dml.space, system::SPACE | system::INDEX).then_some(SpaceId(id))
}

impl Transaction<'_> {
    pub(crate) fn declare_in_migration(&mut self, schema: &Schema) -> Result<()> {
        let (existing, savepoint) = (self.existing()?, self.0.savepoint()?);
        let whole = schema.plan_for(Purpose::Migration, &existing)?;
        // The rows may be yet to fill, or it is too late in the transaction.
        let must_wait = |error: &Error| {
            [Code::FIELD_MISSING, Code::FIELD_TYPE, Code::TUPLE_FOUND, Code::UNSUPPORTED]
                .iter()
                .any(|it| error.is(*it))
        };
        let is_first = self.1.as_ref().is_some_and(|postponed| postponed.spaces.is_empty());
        match is_first.then(|| self.carry_out(whole.writes)) {
            Some(Err(error)) if must_wait(&error) => self.0.roll_back_to(&savepoint),
            Some(outcome) => return outcome,
            None => {}
        }
        let has_rows = |id| self.0.data().space(id).is_ok_and(|space| space.len() > 0);
        let writes = schema.plan_for(Purpose::Filling, &existing)?.writes;
        let (later, now): (Vec<_>, Vec<_>) =
            writes.into_iter().partition(|dml| subject(dml).is_some_and(has_rows));
        let format = later.into_iter().find(|dml| dml.space == system::SPACE);
        self.carry_out(format)
            .or_else(|error| if must_wait(&error) { Ok(()) } else { Err(error) })?;
        self.carry_out(now)?;
        let postponed = self.1.get_or_insert_default();
        postponed.spaces.extend(schema.spaces.iter().cloned());
        for tuple in
            schema.spaces.iter().filter_map(|it| whole.existing.named(system::SPACE, &it.name))
        {
            postponed.defs.push(SpaceDef::parse(tuple)?.into());
        }
        Ok(())
    }

    /// Gives the tuples of `_space` and `_index` that `schema` still needs, if the rows fit them.
    fn check_postponed(&self, schema: &Schema) -> Result<Vec<Definition>> {
        let before = self.existing()?;
        let after = schema.plan_for(Purpose::Migration, &before)?.existing;
        let is_new = |list, tuple: &Tuple| before.of(list).all(|old| old.bytes() != tuple.bytes());
        let mut tuples = Vec::new();
        for space in self.0.spaces() {
            let changed =
                |list| after.about(list, space.def.id.0).filter(move |it| is_new(list, it));
            let new = [system::SPACE, system::INDEX].map(|list| {
                changed(list)
                    .map(move |it| (space.def.name.clone(), list, it.bytes().to_vec().into()))
            });
            let count = tuples.len();
            tuples.extend(new.into_iter().flatten());
            if tuples.len() > count {
                check_rows(space, &after, changed(system::SPACE).next(), changed(system::INDEX))
                    .map_err(|error| {
                        error.within(format_args!(
                            "space '{}' does not fit its declaration after the migration",
                            space.def.name
                        ))
                    })?;
            }
        }
        Ok(tuples)
    }
}

fn check_rows<'a>(
    space: &crate::storage::Space,
    existing: &Existing,
    def: Option<&Tuple>,
    new_indexes: impl Iterator<Item = &'a Tuple>,
) -> Result<()> {
    let def = def.map(SpaceDef::parse).transpose()?.map_or_else(|| space.def.clone(), Arc::new);
    let mut indexes = space.index_defs();
    for tuple in new_indexes {
        indexes.retain(|old| Some(old.id.0) != number(tuple, 1));
        indexes.push(existing.index_def(tuple, &def)?.into());
    }
    Ok(space.redefined(def, indexes, true).map(drop)?)
}

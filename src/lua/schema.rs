//! Keeping `box.space` and its kin in step with the schema, and the field names of tuples.

use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;

use super::Runtime;
use super::codec::{Decoder, FormatId, Options};
use super::failure::Result;
use super::vm::Lua;
use crate::proto::SpaceId;
use crate::proto::msgpack::{Encode, Reader, Token};
use crate::storage::schema::{IndexDef, SpaceDef, system};
use crate::storage::{Database, Format, Space, Tuple, Visibility};

/// A tuple may outlive its space, so a format is never dropped. Past this many, new ones have no names.
const MAX_FORMATS: usize = 65_536;

#[derive(Default)]
pub struct TupleFormat {
    pub names: Vec<String>,
    pub positions: HashMap<Vec<u8>, u32>,
    pub rules: Arc<Format>,
}

/// What the Lua side was last told.
#[derive(Default)]
pub struct Mirror {
    /// The editions of the whole schema, and of its users, functions and sequences.
    editions: (Cell<u64>, Cell<u64>),
    spaces: RefCell<HashMap<SpaceId, Known>>,
    formats: RefCell<Vec<Rc<TupleFormat>>>,
    by_names: RefCell<HashMap<Vec<String>, Vec<FormatId>>>,
}

struct Known {
    serial: u64,
    def: Arc<SpaceDef>,
    indexes: Vec<Arc<IndexDef>>,
    format: FormatId,
}

impl Known {
    fn is(&self, space: &Space) -> bool {
        let indexes = space.index_defs();
        Arc::ptr_eq(&self.def, &space.def)
            && self.indexes.len() == indexes.len()
            && self.indexes.iter().zip(&indexes).all(|(known, now)| Arc::ptr_eq(known, now))
    }
}

/// A space that has gone has no `Known`.
type Changes = Vec<(SpaceId, Option<Known>)>;

impl Mirror {
    #[inline]
    pub fn format_of(&self, space: SpaceId) -> FormatId {
        self.spaces.borrow().get(&space).map(|known| known.format).unwrap_or_default()
    }

    #[inline]
    pub fn format(&self, FormatId(id): FormatId) -> Option<Rc<TupleFormat>> {
        self.formats.borrow().get((id as usize).checked_sub(1)?).cloned()
    }

    pub fn intern(&self, names: Vec<String>, rules: Arc<Format>) -> FormatId {
        let is_same = |id: &&FormatId| self.format(**id).is_some_and(|known| known.rules == rules);
        if let Some(id) =
            self.by_names.borrow().get(&names).and_then(|ids| ids.iter().find(is_same))
        {
            return *id;
        }
        let mut formats = self.formats.borrow_mut();
        if formats.len() >= MAX_FORMATS {
            return FormatId::default();
        }
        let id = FormatId(formats.len() as u32 + 1);
        self.by_names.borrow_mut().entry(names.clone()).or_default().push(id);
        let positions = names.iter().map(|name| name.clone().into_bytes()).zip(0..).collect();
        formats.push(TupleFormat { names, positions, rules }.into());
        id
    }

    fn changes(&self, database: &Database) -> Changes {
        let known = self.spaces.borrow();
        let gone = known.keys().filter(|id| database.space(**id).is_err()).map(|id| (*id, None));
        let changed = database
            .spaces()
            .filter(|space| !known.get(&space.def.id).is_some_and(|it| it.is(space)));
        let changed = changed.map(|space| {
            let names = space.def.fields.iter().map(|field| field.name.clone()).collect();
            let (def, format) = (space.def.clone(), self.intern(names, space.format.clone()));
            (
                def.id,
                Some(Known { serial: space.serial(), def, indexes: space.index_defs(), format }),
            )
        });
        gone.chain(changed).collect()
    }
}

fn put_rows<'a>(rows: impl IntoIterator<Item = &'a Tuple>, out: &mut Vec<u8>) {
    let rows = Vec::from_iter(rows);
    out.array(rows.len());
    rows.iter().for_each(|row| _ = out.raw(row.bytes()));
}

/// Gives the arguments of the hook: the spaces that have changed, and perhaps all rows of the other definitions.
fn describe(database: &Database, changes: &Changes, has_new_objects: bool) -> Vec<u8> {
    let rows_of = |id| database.space(id).into_iter().flat_map(Space::tuples);
    let mut indexes: HashMap<u64, Vec<&Tuple>> =
        changes.iter().map(|(id, _)| (id.0.into(), Vec::new())).collect();
    for row in rows_of(system::INDEX) {
        if let Token::Uint(id) = row.field(0) {
            indexes.entry(id).and_modify(|rows| rows.push(row));
        }
    }
    let mut out = Vec::new();
    out.array(if has_new_objects { 4 } else { 1 }).array(changes.len());
    for (id, known) in changes {
        out.array(if known.is_some() { 5 } else { 1 }).uint(id.0);
        if let Some(Known { serial, def, format, .. }) = known {
            out.uint(*serial).uint(format.0).raw(def.tuple.bytes());
            put_rows(indexes.remove(&id.0.into()).unwrap_or_default(), &mut out);
        }
    }
    for space in [system::FUNC, system::SEQUENCE, system::SPACE_SEQUENCE]
        .into_iter()
        .filter(|_| has_new_objects)
    {
        put_rows(rows_of(space), &mut out);
    }
    out
}

/// If the hook is interrupted, the Lua side is told again.
struct Retry<'a>(&'a Mirror);

impl Drop for Retry<'_> {
    fn drop(&mut self) {
        self.0.editions.0.set(0);
    }
}

impl Runtime {
    /// This must come before a script's next instruction, whenever the schema may have changed.
    #[inline]
    pub(super) fn follow_schema(&self, lua: &Lua) -> Result<()> {
        match self.lent.with(|access| access.look(Database::schema_edition)) {
            Some(edition) if edition != self.schema.editions.0.get() => {
                self.tell_schema(&mut lua.above(), edition)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn tell_schema(&self, lua: &mut Lua, edition: u64) -> Result<()> {
        let mirror = &self.schema;
        let (changes, objects, arguments) = self.access(|access| {
            access.note_seen_in(system::SPACE);
            Ok(access.look(|database| {
                let (changes, objects) =
                    (mirror.changes(database), database.access(Visibility::Latest).edition());
                let arguments = describe(database, &changes, objects != mirror.editions.1.get());
                (changes, objects, arguments)
            }))
        })?;
        mirror.editions.0.set(edition);
        let (retry, function) = (Retry(mirror), self.push_hook(lua, "schema_changed")?);
        let (mut reader, decoder) =
            (Reader::new(&arguments), Decoder { runtime: self, options: &Options::PLAIN });
        (0..reader.array().unwrap_or_default())
            .try_for_each(|_| decoder.value(lua, &mut reader))?;
        lua.call(function, Some(0));
        std::mem::forget(retry);
        mirror.editions.1.set(objects);
        let mut spaces = mirror.spaces.borrow_mut();
        for (id, known) in changes {
            match known {
                Some(known) => spaces.insert(id, known),
                None => spaces.remove(&id),
            };
        }
        Ok(())
    }
}

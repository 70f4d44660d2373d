//! Keeping `box.space` and its kin in step with the schema, and the field names of tuples.

use std::array;
use std::cell::{Cell, RefCell};
use std::rc::Rc;
use std::sync::Arc;

use foldhash::HashMap;
use itertools::Itertools;

use super::Runtime;
use super::codec::{Decoder, FormatId, Options};
use super::failure::Result;
use super::vm::Lua;
use crate::proto::SpaceId;
use crate::proto::msgpack::{self, Encode, Reader};
use crate::storage::schema::{IndexDef, SpaceDef, system};
use crate::storage::{Database, Format, Space, Tuple};

/// A tuple may outlive its space, so a format is never dropped. Past this many, new ones have no names.
const MAX_FORMATS: usize = 65_536;

/// The system spaces whose rows stand in Lua as objects.
const TABLES: [SpaceId; 5] =
    [system::SPACE, system::INDEX, system::FUNC, system::SEQUENCE, system::SPACE_SEQUENCE];

type Tables = [Option<Space>; TABLES.len()];

#[derive(Default)]
pub struct TupleFormat {
    pub names: Vec<String>,
    pub positions: HashMap<Vec<u8>, u32>,
    pub rules: Arc<Format>,
}

/// What the Lua side was last told.
#[derive(Default)]
pub struct Mirror {
    edition: Cell<u64>,
    /// These are copies of the [`TABLES`].
    tables: RefCell<Tables>,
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

    /// Gives the arguments of the hook: the spaces that have changed, and the old and the new rows of each other table.
    fn describe(&self, database: &Database, tables: &Tables) -> (Changes, Vec<u8>) {
        let told = self.tables.borrow();
        let [spaces, indexes, objects @ ..]: [_; TABLES.len()] =
            array::from_fn(|at| match (&told[at], &tables[at]) {
                (Some(old), Some(new)) => old.differences(new),
                (old, new) => {
                    [old, new].map(|table| table.iter().flat_map(Space::tuples).collect())
                }
            });
        let rows = spaces.iter().chain(&indexes).flatten();
        let ids =
            rows.filter_map(|row| Reader::new(msgpack::items(row.bytes()).next()?).uint().ok());
        let changes =
            Vec::from_iter(ids.unique().filter_map(|id| self.change(database, SpaceId(id))));
        let mut out = Vec::new();
        out.array(1 + objects.len()).array(changes.len());
        for (id, known) in &changes {
            out.array(if known.is_some() { 5 } else { 1 }).uint(id.0);
            if let Some(Known { serial, def, format, .. }) = known {
                out.uint(*serial).uint(format.0).raw(def.tuple.bytes());
                put_rows(
                    database
                        .space(system::INDEX)
                        .into_iter()
                        .flat_map(|it| it.tuples_with(0, id.0)),
                    &mut out,
                );
            }
        }
        for [old, new] in objects {
            put_rows(old, out.array(2));
            put_rows(new, &mut out);
        }
        (changes, out)
    }

    fn change(&self, database: &Database, id: SpaceId) -> Option<(SpaceId, Option<Known>)> {
        let known = self.spaces.borrow();
        let Ok(space) = database.space(id) else { return known.get(&id).map(|_| (id, None)) };
        if known.get(&id).is_some_and(|known| known.is(space)) {
            return None;
        }
        let names = space.def.fields.iter().map(|field| field.name.clone()).collect();
        let (def, format) = (space.def.clone(), self.intern(names, space.format.clone()));
        Some((id, Some(Known { serial: space.serial(), def, indexes: space.index_defs(), format })))
    }
}

fn put_rows<'a>(rows: impl IntoIterator<Item = &'a Tuple>, out: &mut Vec<u8>) {
    let rows = Vec::from_iter(rows);
    out.array(rows.len());
    rows.iter().for_each(|row| _ = out.raw(row.bytes()));
}

/// If the hook is interrupted, the Lua side is told again.
struct Retry<'a>(&'a Mirror);

impl Drop for Retry<'_> {
    fn drop(&mut self) {
        self.0.edition.set(0);
    }
}

impl Runtime {
    /// This must come before a script's next instruction, whenever the schema may have changed.
    #[inline]
    pub(super) fn follow_schema(&self, lua: &Lua) -> Result<()> {
        match self.lent.with(|access| access.look(Database::schema_edition)) {
            Some(edition) if edition != self.schema.edition.get() => {
                self.tell_schema(&mut lua.above(), edition)
            }
            _ => Ok(()),
        }
    }

    #[cold]
    fn tell_schema(&self, lua: &mut Lua, edition: u64) -> Result<()> {
        let mirror = &self.schema;
        let ((changes, arguments), tables) = self.access(|access| {
            access.note_seen_in(system::SPACE);
            Ok(access.look(|database| {
                let tables = TABLES.map(|id| database.space(id).ok().cloned());
                (mirror.describe(database, &tables), tables)
            }))
        })?;
        mirror.edition.set(edition);
        let (retry, function) = (Retry(mirror), self.push_hook(lua, "schema_changed")?);
        let (mut reader, decoder) =
            (Reader::new(&arguments), Decoder { runtime: self, options: &Options::PLAIN });
        (0..reader.array().unwrap_or_default())
            .try_for_each(|_| decoder.value(lua, &mut reader))?;
        lua.call(function, Some(0));
        std::mem::forget(retry);
        mirror.tables.replace(tables);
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

//! One step of a change to the schema, and the writes that make it on one node.

use serde::{Deserialize, Serialize};

use super::tables::{granted_kind, number};
use super::{Description, Kind, Object, Tables, field, is_primary, text};
use crate::proto::msgpack::{Encode, encoded};
use crate::proto::{Code, Dml, Error, Result, SpaceId, Write};
use crate::storage::schema::system;
use crate::storage::{Atomic, Database, Tuple};

/// It has at least one of the two. Making it again changes nothing, unless it is a truncation.
#[derive(Debug, Clone, PartialEq, Eq, Serialize, Deserialize)]
pub struct Edit {
    pub(super) old: Option<Object>,
    pub(super) new: Option<Object>,
}

impl Edit {
    pub(super) fn put(object: &Object, old: Option<&Object>) -> Self {
        Self { old: old.cloned(), new: Some(object.clone()) }
    }

    pub(super) fn removal(object: &Object) -> Self {
        Self { old: Some(object.clone()), new: None }
    }

    pub fn truncation(space: &str) -> Self {
        Self::put(&Object::new(Kind::Truncation, encoded(|out| out.array(1).str(space))), None)
    }

    fn objects(&self) -> impl Iterator<Item = &Object> {
        self.new.iter().chain(&self.old)
    }

    pub(super) fn is_of(&self, kinds: &[Kind]) -> bool {
        self.objects().any(|object| kinds.contains(&object.kind))
    }

    pub(super) fn inverse(&self) -> Self {
        Self { old: self.new.clone(), new: self.old.clone() }
    }

    /// The space whose tuples it deletes.
    pub(super) fn emptied_space(&self) -> Option<&str> {
        let object = self.objects().next()?;
        let is_so = match object.kind {
            Kind::Truncation => true,
            Kind::Space => self.new.is_none(),
            Kind::Index => self.new.is_none() && is_primary(&object.row),
            _ => false,
        };
        is_so.then(|| object.subject().1)
    }

    /// Whether it may have to check or index the tuples of a space, given the edits before it.
    pub(super) fn may_build(&self, earlier: &[Self]) -> bool {
        let is_creation =
            |edit: &&Self| edit.old.is_none() && edit.is_of(&[Kind::Space]) && edit.new.is_some();
        let mut created = earlier.iter().chain([self]).filter(is_creation).flat_map(Self::objects);
        self.is_of(&[Kind::Space, Kind::Index, Kind::IndexFunction])
            && self.new.as_ref().is_some_and(|new| created.all(|it| it.subject() != new.subject()))
    }

    /// The names of the user or the role that it changes, or whose rights it does.
    pub fn users(&self) -> impl Iterator<Item = &str> {
        let subjects = self.objects().map(Object::subject);
        subjects.filter(|(kind, _)| *kind == Kind::User).map(|(_, name)| name)
    }

    /// Whether a router that has `local` keeps it to itself: it is about something built in, or the router's own.
    pub fn is_private(&self, earlier: &[Self], local: &Description) -> bool {
        let Some(subject) = self.objects().last().map(Object::subject) else { return false };
        let names_it = |edit: &Self| {
            edit.new.as_ref().is_some_and(|new| new.kind.is_named() && new.subject() == subject)
                && edit.old.as_ref().is_none_or(|old| local.is_marked(old.subject()))
        };
        !local.is_marked(subject) && !earlier.iter().chain([self]).any(names_it)
    }

    /// Its author will go on with the id that it has chosen, which a router may have given to another object since.
    pub fn check_id(&self, earlier: &[Self], local: &Description) -> Result<()> {
        let Some(new) = self.new.as_ref().filter(|it| it.kind.is_named() && self.old.is_none())
        else {
            return Ok(());
        };
        let has_it =
            |other: &Object| other.kind == new.kind && field(&other.row, 0) == field(&new.row, 0);
        match local.0.iter().any(has_it) && !earlier.iter().flat_map(|it| &it.old).any(has_it) {
            true => Err(Code::TUPLE_FOUND.error(format!(
                "Duplicate key exists in space '{}': the id has just been taken; run it again",
                new.kind.table()
            ))),
            false => Ok(()),
        }
    }

    pub fn is_removal(&self) -> bool {
        self.new.is_none()
    }

    pub fn is_about_access(&self) -> bool {
        self.is_of(&[Kind::User, Kind::Grant, Kind::Function])
    }

    /// The edits that keep an object's mark with it, if it is of a kind that `is_marked`.
    pub fn marks(&self, is_marked: impl Fn(Kind) -> bool) -> Vec<Self> {
        let [old, new] = [&self.old, &self.new].map(|object| {
            let object = object.as_ref().filter(|it| it.kind.is_named() && is_marked(it.kind))?;
            Some(Object::mark_of(object.subject()))
        });
        let edits = old.iter().map(Self::removal).chain(new.iter().map(|it| Self::put(it, None)));
        edits.filter(|_| old != new).collect()
    }

    /// Checks that its author has seen the schema as it is. Only a superuser may share a user that the storages
    /// have had to themselves.
    pub fn check_against(
        &self,
        earlier: &[Self],
        cluster: &Description,
        is_superuser: bool,
    ) -> Result<()> {
        let Some(object) = self.old.as_ref().or(self.new.as_ref()) else { return Ok(()) };
        let is_touched = earlier.iter().flat_map(Self::objects).any(|it| it.key() == object.key());
        let renamed = self.new.as_ref().filter(|new| new.key() != object.key());
        let is_freed =
            |new: &Object| earlier.iter().flat_map(|it| &it.old).any(|it| it.key() == new.key());
        if let Some(new) = renamed.filter(|new| cluster.find(new).is_some() && !is_freed(new)) {
            return Err(duplicate(new));
        }
        let (kind, name) = object.subject();
        let is_current = match (&self.old, cluster.find(object), object.kind) {
            _ if is_touched => true,
            (None, Some(_), Kind::User) => is_superuser && !cluster.is_marked((kind, name)),
            (None, Some(_), Kind::Grant) | (None, None, _) => true,
            (Some(old), Some(found), _) => old.is_like(found),
            (None, Some(_), _) | (Some(_), None, _) => false,
        };
        match (is_current, &self.old) {
            (true, _) => Ok(()),
            (false, None) => Err(duplicate(object)),
            (false, Some(_)) => Err(Code::TRANSACTION_CONFLICT.error(format!(
                "Transaction has been aborted by conflict: '{name}' has just changed on the storages; run it again"
            ))),
        }
    }

    /// An edit that `reverts` another removes only what that has made, and no tuple.
    pub fn writes(&self, database: &Database, reverts: bool) -> Result<Vec<Dml<'static>>> {
        let tables = Tables::of(database);
        let found = self.old.iter().chain(&self.new).find_map(|object| tables.find(object));
        let Some(new) = &self.new else {
            let Some((old, found)) = self.old.as_ref().zip(found) else { return Ok(Vec::new()) };
            let emptied = self.emptied_space().and_then(|name| database.latest_space(name));
            let is_kept = emptied.is_some_and(|space| space.len() > 0)
                || !old.is_like(&tables.object(old.kind, found));
            return if reverts && is_kept {
                Ok(Vec::new())
            } else {
                removal(&tables, old.kind, found)
            };
        };
        if new.kind == Kind::Truncation {
            let space = database.latest_space(new.subject().1);
            return Ok(space.map(|space| Database::truncation(space.def.id)).into_iter().collect());
        }
        let is_foreign = |found: &Tuple| !new.is_like(&tables.object(new.kind, found));
        if self.old.is_none()
            && self.is_of(&[Kind::Space, Kind::Index])
            && found.is_some_and(is_foreign)
        {
            return Err(Code::TUPLE_FOUND.error(format!(
                "'{}' has another row in '{}' there already; make it the same, or drop it",
                new.subject().1,
                new.kind.table()
            )));
        }
        let row = tables.row_for(new, found)?;
        let is_needed = found.is_none_or(|found| found.bytes() != row);
        let (space, tuple) = (tables.table(new.kind)?.def.id, row.into());
        // A change stream tells a new space by its INSERT.
        let write =
            if found.is_some() { Write::Replace { tuple } } else { Write::Insert { tuple } };
        Ok(is_needed.then_some(Dml { space, write }).into_iter().collect())
    }
}

fn duplicate(object: &Object) -> Error {
    let (table, (_, name)) = (object.kind.table(), object.subject());
    Code::TUPLE_FOUND
        .error(format!("Duplicate key exists in space '{table}' on the storages, for '{name}'"))
}

/// Deletes `row`, after all that depends on it here. A replica set may have grants and indexes of its own.
fn removal(tables: &Tables, kind: Kind, row: &Tuple) -> Result<Vec<Dml<'static>>> {
    let (id, name) = (number(field(row.bytes(), 0)), text(row.bytes(), 2));
    let has_id = |other: &[u8], position| number(field(other, position)) == id;
    let empties = kind == Kind::Space || kind == Kind::Index && is_primary(row.bytes());
    let depends = |of: Kind, other: &[u8]| match of {
        Kind::Grant => {
            granted_kind(other) == Some(kind) && has_id(other, 3)
                || kind == Kind::User && has_id(other, 1)
        }
        Kind::Index | Kind::IndexFunction | Kind::SpaceSequence => empties && has_id(other, 0),
        Kind::Truncation => kind == Kind::Space && has_id(other, 0),
        Kind::ShardingKey | Kind::ShardingFunction => kind == Kind::Space && text(other, 0) == name,
        _ => false,
    };
    let deletion = |of: Kind, row: &Tuple| {
        let table = tables.table(of)?;
        Ok(Dml::delete(table.def.id, table.key_of(row).unwrap_or_default().into()))
    };
    let rows = Kind::ALL.into_iter().flat_map(|of| tables.rows(of).map(move |other| (of, other)));
    let dependents: Vec<_> =
        rows.filter(|(of, other)| !other.is(row) && depends(*of, other.bytes())).collect();
    let by_id =
        |space: SpaceId| Dml::delete(space, encoded(|out| out.array(1).raw(field(row.bytes(), 0))));
    let value = (kind == Kind::Sequence).then(|| Ok(by_id(system::SEQUENCE_DATA)));
    let deletions = dependents.into_iter().rev().map(|(of, other)| deletion(of, other));
    deletions.chain(value).chain([deletion(kind, row)]).collect()
}

pub fn apply(atomic: &mut Atomic, edits: &[Edit], reverts: bool) -> Result<()> {
    for edit in edits {
        for dml in edit.writes(atomic.data(), reverts)? {
            atomic.write_unmetered(&dml)?;
        }
    }
    Ok(())
}

/// Makes the edits in any order that works, since a space may refer to a later one. Gives why the rest have failed.
pub fn apply_what_fits(atomic: &mut Atomic, mut edits: Vec<Edit>) -> Result<Vec<(Kind, Error)>> {
    loop {
        let (count, mut failures) = (edits.len(), Vec::new());
        for edit in std::mem::take(&mut edits) {
            let savepoint = atomic.savepoint()?;
            if let Err(error) = apply(atomic, std::slice::from_ref(&edit), false) {
                atomic.roll_back_to(&savepoint);
                failures.extend(edit.objects().next().map(|object| (object.kind, error)));
                edits.push(edit);
            }
        }
        if edits.is_empty() || edits.len() == count {
            return Ok(failures);
        }
    }
}

//! Holding a client's write to the foreign keys of its space, and to those that lead there.
//!
//! Both checks look at the data from before the write, as a Tarantool follower's do. So a new row cannot refer to itself.

use itertools::Itertools;

use super::catalog::Catalog;
use super::dml::{self, Source};
use super::index::{Index, Range};
use super::schema::{FieldName, ForeignKey, SpaceDef};
use super::space::Space;
use crate::proto::msgpack::{self, Encode, NIL};
use crate::proto::{Code, Dml, Error, Result, Write};

/// One side of a foreign key.
#[derive(Clone, Copy)]
enum Side {
    Child,
    Parent,
}

impl ForeignKey {
    fn names(&self, side: Side) -> impl Iterator<Item = &FieldName> {
        self.fields.iter().map(move |(child, parent)| match side {
            Side::Child => child,
            Side::Parent => parent,
        })
    }

    fn numbers(&self, side: Side, space: &SpaceDef) -> Option<Vec<u32>> {
        self.names(side).map(|name| name.number_in(&space.fields)).collect()
    }

    /// Gives the encoded value of each of the key's fields.
    fn values<'a>(&self, side: Side, space: &SpaceDef, tuple: &'a [u8]) -> Option<Vec<&'a [u8]>> {
        let value = |number: u32| msgpack::items(tuple).nth(number as usize).unwrap_or(NIL);
        Some(self.numbers(side, space)?.into_iter().map(value).collect())
    }

    /// Gives the index that has just the key's fields, and for each of its parts the place among those.
    fn index<'a>(&self, side: Side, space: &'a Space) -> Option<(&'a Index, Vec<usize>)> {
        let numbers = self.numbers(side, &space.def)?;
        let is_fit = |index: &&Index| {
            index.def.parts.len() == numbers.len()
                && (index.def.is_unique || matches!(side, Side::Child))
        };
        space.indexes().iter().filter(is_fit).find_map(|index| {
            let places = index.def.parts.iter().map(|part| {
                numbers.iter().position(|number| *number == part.field && part.path.is_empty())
            });
            Some((index, places.collect::<Option<_>>()?))
        })
    }

    /// Fails unless the parent has the row that `tuple` of the space `child` names.
    pub fn check_parent(
        &self,
        child: &SpaceDef,
        tuple: &[u8],
        parent: Option<&Space>,
    ) -> Result<()> {
        let failed = |problem: &str| match self.field {
            Some(field) => Code::FIELD_FOREIGN_KEY_FAILED.error(format!(
                "Foreign key constraint '{}' failed for field '{}': {problem}",
                self.name,
                child.describe_field(field)
            )),
            None => Code::COMPLEX_FOREIGN_KEY_FAILED
                .error(format!("Foreign key constraint '{}' failed: {problem}", self.name)),
        };
        let values = self.values(Side::Child, child, tuple);
        let values = values.ok_or_else(|| failed("wrong local field name"))?;
        if values.iter().all(|value| *value == NIL) {
            return Ok(());
        }
        let index = parent.and_then(|parent| self.index(Side::Parent, parent));
        let index = index.ok_or_else(|| failed("foreign index was not found"))?;
        match has_key(index, &values) {
            _ if values.contains(&NIL) => Err(failed("extract key failed")),
            None => Err(failed("wrong key type")),
            Some(false) => Err(failed("foreign tuple was not found")),
            Some(true) => Ok(()),
        }
    }

    /// Fails if a row of `child` names `old`, which `new` is to replace.
    fn check_children(
        &self,
        (parent, child): (&Space, &Space),
        old: &[u8],
        new: Option<&[u8]>,
    ) -> Result<()> {
        let failed = |problem: &str| -> Error {
            Code::FOREIGN_KEY_INTEGRITY
                .error(format!("Foreign key '{}' integrity check failed: {problem}", self.name))
        };
        let values = |tuple| self.values(Side::Parent, &parent.def, tuple);
        let before = values(old).ok_or_else(|| failed("wrong foreign field name"))?;
        if new.and_then(values).is_some_and(|after| after == before) {
            return Ok(());
        }
        let index = self.index(Side::Child, child).ok_or_else(|| failed("index was not found"))?;
        match has_key(index, &before) {
            _ if before.iter().all(|value| *value == NIL) => Ok(()),
            None => Err(failed("wrong key type")),
            Some(true) => Err(failed("tuple is referenced")),
            Some(false) => Ok(()),
        }
    }
}

/// Gives `None` if the values do not fit the index.
fn has_key((index, places): (&Index, Vec<usize>), values: &[&[u8]]) -> Option<bool> {
    let mut array = Vec::new();
    array
        .array(places.len())
        .raw(&places.iter().map(|place| values[*place]).collect_vec().concat());
    let key = index.order.prefix(&array).ok()?;
    Some(index.scan(&index.entries, Range::Eq, &key, None).next().is_some())
}

#[cold]
pub fn check_write(catalog: &Catalog, dml: &Dml, source: Source) -> Result<()> {
    let space = catalog.space(dml.space)?;
    let mut children = catalog.children_of(dml.space).peekable();
    if space.def.foreign_keys.is_empty() && children.peek().is_none() {
        return Ok(());
    }
    let (old, new) = dml::preview(space, &dml.write, source)?;
    let new = new.as_ref().map(|new| new.bytes());
    for tuple in dml.write.offered_tuple().into_iter().chain(new).dedup() {
        for key in &space.def.foreign_keys {
            key.check_parent(&space.def, tuple, catalog.find(key.parent))?;
        }
    }
    // An INSERT removes no row.
    let Some(old) = old.filter(|_| !matches!(dml.write, Write::Insert { .. })) else {
        return Ok(());
    };
    children.try_for_each(|child| {
        let mut keys = child.def.foreign_keys.iter().filter(|key| key.parent == dml.space);
        keys.try_for_each(|key| key.check_children((space, child), old.bytes(), new))
    })
}

//! The secondary indexes whose order is not that of a tuple's fields: BITSET, RTREE and functional ones.

mod bitset;
mod chunks;
mod functional;
mod rtree;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use super::index::Index;
use super::schema::{IndexDef, IndexKind, SpaceDef};
use super::tuple::Tuple;
use crate::proto::Result;

pub use bitset::{BitQuery, BitTest, Bitset};
pub use functional::Functional;
#[cfg(feature = "lua")]
pub use functional::{KeyFunction, set_evaluator};
pub use rtree::{Relation, Rtree};

/// Cloning is cheap, and gives a view that later changes do not reach.
#[derive(Clone)]
pub struct SpecialIndex {
    pub def: Arc<IndexDef>,
    pub content: Content,
}

#[derive(Clone)]
pub enum Content {
    Bitset(Bitset),
    Rtree(Rtree),
    Functional(Functional),
}

impl SpecialIndex {
    pub fn empty(def: Arc<IndexDef>, space: &SpaceDef, primary: &Index) -> Self {
        let order = primary.order.clone();
        let content = match def.kind {
            IndexKind::Bitset => Content::Bitset(Bitset::new(&def, order)),
            IndexKind::Rtree => Content::Rtree(Rtree::new(&def, order)),
            _ => Content::Functional(Functional::new(&def, space, &primary.def.parts)),
        };
        Self { def, content }
    }

    /// Whether it holds what `other` would for the same tuples.
    pub fn can_stand_for(&self, other: &Self) -> bool {
        match (&self.content, &other.content) {
            (Content::Bitset(a), Content::Bitset(b)) => a.has_layout_of(b),
            (Content::Rtree(a), Content::Rtree(b)) => a.has_layout_of(b),
            (Content::Functional(a), Content::Functional(b)) => a.can_stand_for(b),
            _ => false,
        }
    }

    /// Takes over the entries of an index that [can stand for](Self::can_stand_for) this one.
    pub fn take_entries_of(&mut self, old: &Self) {
        match (&mut self.content, &old.content) {
            (Content::Functional(new), Content::Functional(old)) => new.take_entries_of(old),
            (new, old) => *new = old.clone(),
        }
    }

    /// Refuses a client's tuple that the index cannot take.
    pub fn check(&self, tuple: &[u8]) -> Result<()> {
        match &self.content {
            Content::Bitset(_) => Ok(()),
            Content::Rtree(index) => index.check(tuple),
            Content::Functional(index) => index.check(tuple),
        }
    }

    /// This is like [`Index::replace`]. The error is the primary key of the tuple that is in the way.
    pub fn replace(&mut self, old: Option<&Tuple>, new: &Tuple) -> Result<(), Vec<u8>> {
        if let Content::Functional(index) = &mut self.content {
            return index.replace(old, new);
        }
        self.exchange(old, Some(new));
        Ok(())
    }

    /// Takes `out` out and puts `back` in, unchecked.
    pub fn exchange(&mut self, out: Option<&Tuple>, back: Option<&Tuple>) {
        match &mut self.content {
            Content::Bitset(index) => index.exchange(out, back),
            Content::Rtree(index) => index.exchange(out, back),
            Content::Functional(index) => index.exchange(out, back),
        }
    }

    /// Replaces the content with `tuples`, which are in the order of the primary key. An error has the tuple that
    /// cannot go in, and the primary key of the one that is in its way.
    pub fn fill<'a>(
        &mut self,
        mut tuples: impl Iterator<Item = &'a Tuple>,
    ) -> Result<(), (&'a Tuple, Vec<u8>)> {
        match &mut self.content {
            Content::Bitset(index) => index.fill(tuples),
            Content::Rtree(index) => index.fill(tuples),
            Content::Functional(index) => {
                index.clear();
                tuples.try_for_each(|it| index.replace(None, it).map_err(|holder| (it, holder)))?
            }
        }
        Ok(())
    }

    pub fn memory(&self) -> usize {
        match &self.content {
            Content::Bitset(index) => index.memory(),
            Content::Rtree(index) => index.memory(),
            Content::Functional(index) => index.memory(),
        }
    }
}

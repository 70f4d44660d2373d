//! One index of a space: its tuples in the order of one key.

mod bulk;
mod span;
mod twins;

use std::cmp::Ordering;
use std::sync::Arc;

use super::key::{Entry, Key, KeyDef, Like, Part};
use super::schema::IndexDef;
use super::tree::{Direction, Tree};
use super::tuple::Tuple;

pub use bulk::Arrival;
pub use span::Span;

/// This says which tuples a scan yields, relative to its key, and in which direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Range {
    Eq,
    ReverseEq,
    Lt,
    Le,
    Ge,
    Gt,
    /// This is like `Gt`, and past the strings that start with the key.
    NextPrefix,
    /// The key does not matter.
    All,
}

impl Range {
    pub fn is_equality(self) -> bool {
        matches!(self, Self::Eq | Self::ReverseEq)
    }

    pub fn direction(self) -> Direction {
        match self {
            Self::Eq | Self::Ge | Self::Gt | Self::NextPrefix | Self::All => Direction::Forward,
            Self::ReverseEq | Self::Lt | Self::Le => Direction::Backward,
        }
    }
}

/// Cloning is cheap, and gives a view that later changes do not reach.
#[derive(Clone)]
pub struct Index {
    pub def: Arc<IndexDef>,
    pub order: Arc<KeyDef>,
    pub entries: Tree<Tuple>,
}

/// Two tuples with the same key in a unique index.
pub struct Collision {
    pub old: Tuple,
    pub new: Tuple,
}

impl Index {
    pub fn empty(def: Arc<IndexDef>, primary: &[Part]) -> Self {
        let order = Arc::new(KeyDef::new(&def.parts, def.is_unique, primary));
        Self { def, order, entries: Tree::default() }
    }

    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.entries.iter().map(|(_, tuple)| tuple)
    }

    /// `key` has every part.
    #[inline]
    pub fn get(&self, key: &Key) -> Option<&Tuple> {
        self.entries.get(&Like(&self.order, key))
    }

    /// This is like [`get`](Self::get), outside a batch.
    #[inline]
    pub fn get_cold(&self, key: &Key) -> Option<&Tuple> {
        self.entries.get_cold(&Like(&self.order, key))
    }

    /// The tuple that has the same key as `tuple`.
    pub fn get_like(&self, tuple: &Tuple) -> Option<&Tuple> {
        self.entries.get(&Like(&self.order, self.order.entry(tuple)))
    }

    pub fn have_same_key(&self, a: &Tuple, b: &Tuple) -> bool {
        self.order.compare(self.order.entry(a), self.order.entry(b)).is_eq()
    }

    /// Adds `owned`, a clone of `tuple`, to an index that is not multikey. Returns what it displaced.
    #[inline]
    pub fn insert(&mut self, tuple: &Tuple, owned: Tuple) -> Option<Tuple> {
        let entry = Some(self.order.entry(tuple)).filter(|entry| self.order.admits(*entry))?;
        self.entries.insert(entry.hint, owned, &Like(&self.order, entry))
    }

    /// Puts `new` in the place of `old`. If another tuple has one of its keys, that tuple is the
    /// error, and the index is as it was.
    #[inline]
    pub fn replace(&mut self, old: Option<&Tuple>, new: &Tuple) -> Result<(), Tuple> {
        let is_old = |tuple: &Tuple| old.is_some_and(|old| old.is(tuple));
        if self.order.is_multikey() {
            let mut holders = (self.order.entries(new))
                .filter_map(|sought| self.entries.get(&Like(&self.order, sought)));
            if let Some(other) = holders.find(|holder| !is_old(holder)) {
                return Err(other.clone());
            }
            drop(holders);
            self.exchange(old, Some(new));
            return Ok(());
        }
        // A collision is rare, so it is cheaper to undo one than to look first.
        match self.insert(new, new.clone()) {
            None => self.exchange(old, None),
            Some(displaced) if is_old(&displaced) => {}
            Some(other) => {
                self.insert(&other, other.clone());
                return Err(other);
            }
        }
        Ok(())
    }

    /// Takes `out` out and puts `back` in, unchecked.
    pub fn exchange(&mut self, out: Option<&Tuple>, back: Option<&Tuple>) {
        let (order, entries) = (&self.order, &mut self.entries);
        for sought in out.into_iter().flat_map(|tuple| order.entries(tuple)) {
            entries.remove(&Like(order, sought));
        }
        for entry in back.into_iter().flat_map(|tuple| order.entries(tuple)) {
            entries.insert(entry.hint, entry.tuple.clone(), &Like(order, entry));
        }
    }

    /// Scans `entries`, which are this index's own or others in the same order. With `after`, the
    /// scan starts past that position instead of at the key.
    pub fn scan<'a>(
        &'a self,
        entries: &'a Tree<Tuple>,
        range: Range,
        key: &'a Key,
        after: Option<&Key>,
    ) -> impl Iterator<Item = Entry<'a>> + use<'a> {
        let (order, direction) = (&self.order, range.direction());
        // An empty key means "from the very end" to every iterator, the strict ones too.
        let starts_after_equals = match range {
            _ if after.is_some() => direction == Direction::Forward,
            _ if key.len == 0 => direction == Direction::Backward,
            Range::Eq | Range::Ge | Range::Lt | Range::All => false,
            Range::ReverseEq | Range::Le | Range::Gt | Range::NextPrefix => true,
        };
        let last_before = if starts_after_equals { Ordering::Equal } else { Ordering::Less };
        let is_before = |entry: Entry| match range {
            Range::All => false,
            Range::NextPrefix if after.is_none() && key.len > 0 && order.extends(entry, key) => {
                true
            }
            _ => order.compare_with_key(entry, after.unwrap_or(key)) <= last_before,
        };
        let hint = (order.hint_of_key(after.unwrap_or(key)))
            .filter(|_| !matches!(range, Range::All | Range::NextPrefix));
        let walk = entries.walk(direction, hint, |hint, tuple| is_before(Entry { hint, tuple }));
        walk.map(Entry::from).take_while(move |entry| {
            !range.is_equality() || order.compare_with_key(*entry, key).is_eq()
        })
    }
}

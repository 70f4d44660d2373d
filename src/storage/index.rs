//! One index of a space: its tuples in the order of one key.

use std::cmp::Ordering;
use std::sync::Arc;

use super::key::{Entry, Key, KeyDef, Part};
use super::schema::IndexDef;
use super::tree::{Direction, Tree};
use super::tuple::Tuple;

/// Which tuples a scan yields, relative to its key, and in which direction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Range {
    Eq,
    ReverseEq,
    Lt,
    Le,
    Ge,
    Gt,
}

impl Range {
    pub fn direction(self) -> Direction {
        match self {
            Self::Eq | Self::Ge | Self::Gt => Direction::Forward,
            Self::ReverseEq | Self::Lt | Self::Le => Direction::Backward,
        }
    }
}

/// Cloning is cheap, and gives a view that later changes do not reach.
#[derive(Clone)]
pub struct Index {
    pub def: Arc<IndexDef>,
    pub order: Arc<KeyDef>,
    pub entries: Tree<Entry>,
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

    /// Replaces the content with `tuples`, in any order.
    pub fn fill<'a>(&mut self, tuples: impl Iterator<Item = &'a Tuple>) -> Result<(), Collision> {
        let order = &self.order;
        let mut entries: Vec<_> =
            tuples.filter(|tuple| !order.excludes(tuple)).map(|tuple| order.entry(tuple)).collect();
        entries.sort_unstable_by(|a, b| order.compare(a, b));
        if let Some(pair) =
            entries.windows(2).find(|pair| order.compare(&pair[0], &pair[1]).is_eq())
        {
            return Err(Collision { old: pair[0].tuple.clone(), new: pair[1].tuple.clone() });
        }
        self.entries = Tree::from_sorted(entries);
        Ok(())
    }

    pub fn tuples(&self) -> impl Iterator<Item = &Tuple> {
        self.entries.iter().map(|entry| &entry.tuple)
    }

    pub fn get(&self, key: &Key) -> Option<&Tuple> {
        self.entries.get(|entry| self.order.compare_with_key(entry, key)).map(|entry| &entry.tuple)
    }

    /// The tuple that has the same key as `tuple`.
    pub fn get_like(&self, tuple: &Tuple) -> Option<&Tuple> {
        let sought = self.order.entry(tuple);
        self.entries.get(|entry| self.order.compare(entry, &sought)).map(|entry| &entry.tuple)
    }

    pub fn have_same_key(&self, a: &Tuple, b: &Tuple) -> bool {
        self.order.compare(&self.order.entry(a), &self.order.entry(b)).is_eq()
    }

    /// Returns the tuple that had the same key, which is no longer in the index.
    pub fn insert(&mut self, tuple: &Tuple) -> Option<Tuple> {
        let order = &self.order;
        if order.excludes(tuple) {
            return None;
        }
        self.entries.insert(order.entry(tuple), |a, b| order.compare(a, b)).map(|entry| entry.tuple)
    }

    pub fn remove(&mut self, tuple: &Tuple) {
        let sought = self.order.entry(tuple);
        self.entries.remove(|entry| self.order.compare(entry, &sought));
    }

    /// Scans `entries`, which are this index's own or others in the same order.
    pub fn scan<'a>(
        &'a self,
        entries: &'a Tree<Entry>,
        range: Range,
        key: &'a Key,
    ) -> impl Iterator<Item = &'a Entry> {
        let order = move |entry: &Entry| self.order.compare_with_key(entry, key);
        // An empty key means "from the very end" to every iterator, the strict ones too.
        let starts_after_equals = match range {
            _ if key.len == 0 => range.direction() == Direction::Backward,
            Range::Eq | Range::Ge | Range::Lt => false,
            Range::ReverseEq | Range::Le | Range::Gt => true,
        };
        let last_before = if starts_after_equals { Ordering::Equal } else { Ordering::Less };
        let only_equals = matches!(range, Range::Eq | Range::ReverseEq);
        entries
            .walk(range.direction(), |entry| order(entry) <= last_before)
            .take_while(move |entry| !only_equals || order(entry).is_eq())
    }
}

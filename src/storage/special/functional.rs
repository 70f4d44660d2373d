//! An index on the keys that a stored function makes of each tuple.
//!
//! Its entries are tuples of their own: a key, and then the primary key. A row from a log is never refused for its
//! function's sake. If that fails on one, the index is *broken*: it answers nothing until it is built again.

use std::sync::{Arc, OnceLock};

use tracing::error;

use crate::proto::msgpack::{self, Encode, Reader, Token};
use crate::proto::{Code, Error, Result};
use crate::storage::index::Index;
use crate::storage::key::{KeyDef, Like, Part};
use crate::storage::schema::{IndexDef, KeySource, SpaceDef};
use crate::storage::serial;
use crate::storage::tuple::Tuple;

/// It gives the array of all that the function returns, or the text of its error.
type Evaluator = fn(&KeyFunction, &[u8]) -> Result<Vec<u8>, String>;

/// Tuples enter indexes on many threads, such as those of recovery, and those know nothing of Lua.
static EVALUATOR: OnceLock<Evaluator> = OnceLock::new();

/// The functional indexes that are defined from now on will be built.
#[cfg(feature = "lua")]
pub fn set_evaluator(evaluator: Evaluator) {
    EVALUATOR.get_or_init(|| evaluator);
}

#[cfg_attr(not(feature = "lua"), expect(dead_code))]
pub struct KeyFunction {
    /// No other function has this.
    pub serial: u64,
    pub source: KeySource,
    /// The function may name the tuple's fields.
    pub field_names: Vec<String>,
}

#[derive(Clone)]
pub struct Functional {
    pub keys: Index,
    fixed: Arc<Fixed>,
    state: State,
    entry_memory: usize,
}

struct Fixed {
    /// This names the index and its space in errors.
    place: String,
    primary: KeyDef,
    /// This finds the primary key in an entry.
    row: KeyDef,
}

#[derive(Clone)]
enum State {
    Working(Arc<KeyFunction>, Evaluator),
    Broken(Arc<Error>),
}

impl Functional {
    pub fn new(def: &Arc<IndexDef>, space: &SpaceDef, primary: &[Part]) -> Self {
        let moved = |(field, part): (u32, &Part)| Part { field, path: Vec::new(), ..part.clone() };
        let own: Vec<_> = (0..).zip(&def.parts).map(moved).collect();
        let row: Vec<_> = (own.len() as u32..).zip(primary).map(moved).collect();
        let order = KeyDef::new(&own, def.is_unique, &row).into();
        let place = format!("functional index '{}' of space '{}'", def.name, space.name);
        let state = match (&def.key_source, EVALUATOR.get()) {
            (Some(source), Some(evaluate)) => {
                let field_names = space.fields.iter().map(|field| field.name.clone()).collect();
                let (serial, source) = (serial::next(), source.clone());
                State::Working(KeyFunction { serial, source, field_names }.into(), *evaluate)
            }
            _ => State::Broken(
                Error::unsupported(format_args!("the {place} without Lua and a function in it"))
                    .into(),
            ),
        };
        let [primary, row] = [primary, &row].map(|parts| KeyDef::new(parts, true, &[]));
        Self {
            keys: Index { def: def.clone(), order, entries: Default::default() },
            fixed: Fixed { place, primary, row }.into(),
            state,
            entry_memory: 0,
        }
    }

    pub fn can_stand_for(&self, other: &Self) -> bool {
        let (State::Working(ours, _), State::Working(theirs, _)) = (&self.state, &other.state)
        else {
            return false;
        };
        (&ours.source, &ours.field_names) == (&theirs.source, &theirs.field_names)
            && self.keys.order == other.keys.order
            && self.fixed.primary == other.fixed.primary
    }

    pub fn take_entries_of(&mut self, old: &Self) {
        (self.keys.entries, self.entry_memory) = (old.keys.entries.clone(), old.entry_memory);
    }

    pub fn clear(&mut self) {
        (self.keys.entries, self.entry_memory) = Default::default();
    }

    pub fn memory(&self) -> usize {
        self.entry_memory + self.keys.entries.size()
    }

    /// Fails if it is broken.
    pub fn usable(&self) -> Result<&Index> {
        match &self.state {
            State::Working(..) => Ok(&self.keys),
            State::Broken(cause) => Err(Error::clone(cause)),
        }
    }

    pub fn primary_key(&self, entry: &Tuple) -> Vec<u8> {
        self.fixed.row.position_of(self.fixed.row.entry(entry))
    }

    /// A broken index can tell no duplicate, which its peers would then meet. Otherwise it keeps no write out.
    pub fn check(&self, tuple: &[u8]) -> Result<()> {
        match self.keys.def.is_unique {
            true => self.usable().and_then(|_| self.entries_of(tuple)).map(drop),
            false => self.entries_of(tuple).map(drop),
        }
    }

    /// Gives them in their order, and each once. A broken index has none.
    pub fn entries_of(&self, tuple: &[u8]) -> Result<Vec<Tuple>> {
        let State::Working(function, evaluate) = &self.state else { return Ok(Vec::new()) };
        let (Fixed { place, primary, .. }, order) = (&*self.fixed, &self.keys.order);
        let misfit = |problem: &str| {
            let text = format!("Key format doesn't match one defined in {place}: {problem}");
            Code::FUNC_INDEX_FORMAT.error(text)
        };
        let values = evaluate(function, tuple).map_err(|cause| {
            let text =
                format!("Failed to build a key for {place}: can't evaluate function: {cause}");
            Code::FUNC_INDEX_FUNC.error(text)
        })?;
        let mut returned = Reader::new(&values);
        let keys = match (returned.array()?, function.source.is_multikey) {
            (1, false) => &values,
            (1, true) if matches!(returned.peek()?, Token::Array(_)) => returned.rest(),
            (1, true) => return Err(misfit("a multikey function mustn't return a scalar")),
            _ => return Err(misfit("to many values were returned")),
        };
        let (mut row, mut entries) = (Vec::new(), Vec::new());
        primary.put_key_of(tuple, &mut row);
        let mut row = Reader::new(&row);
        let (row_len, expected) = (row.array()? as usize, self.keys.def.parts.len());
        for key in msgpack::items(keys) {
            let mut parts = Reader::new(key);
            let got = parts
                .array()
                .map_err(|_| misfit("supplied key type is invalid: expected array"))?;
            if got as usize != expected {
                return Err(misfit(&format!(
                    "Invalid key part count in an exact match (expected {expected}, got {got})"
                )));
            }
            order
                .prefix(key)
                .map_err(|_| misfit("key does not follow functional index definition"))?;
            let entry =
                Tuple::new(Vec::new().array(expected + row_len).raw(parts.rest()).raw(row.rest()));
            entries.extend(Some(entry).filter(|entry| order.admits(order.entry(entry))));
        }
        entries.sort_by(|a, b| order.sort_order(order.entry(a), order.entry(b)));
        entries.dedup_by(|a, b| self.keys.have_same_key(a, b));
        Ok(entries)
    }

    fn is_of_same_row(&self, a: &Tuple, b: &Tuple) -> bool {
        let row = &self.fixed.row;
        row.compare(row.entry(a), row.entry(b)).is_eq()
    }

    #[cold]
    fn give_up(&mut self, cause: &str) {
        let text = format!(
            "The {} is incomplete, and cannot be used: {cause}. Mend the tuple or the function, and create the index again",
            self.fixed.place
        );
        error!("{text}");
        self.state = State::Broken(Code::FUNC_INDEX_FUNC.error(text).into());
        self.clear();
    }

    fn entries_or_give_up(&mut self, tuple: Option<&Tuple>) -> Vec<Tuple> {
        let entries = tuple.map_or(Ok(Vec::new()), |tuple| self.entries_of(tuple.bytes()));
        entries.inspect_err(|error| self.give_up(&error.message)).unwrap_or_default()
    }

    /// The error is the primary key of the tuple that has one of the new keys.
    pub fn replace(&mut self, old: Option<&Tuple>, new: &Tuple) -> Result<(), Vec<u8>> {
        let entries = self.entries_or_give_up(Some(new));
        for entry in entries.iter().filter(|_| self.keys.def.is_unique) {
            if let Some(other) =
                self.keys.get_like(entry).filter(|it| !self.is_of_same_row(it, entry))
            {
                return Err(self.primary_key(other));
            }
        }
        self.swap(old, entries);
        Ok(())
    }

    pub fn exchange(&mut self, out: Option<&Tuple>, back: Option<&Tuple>) {
        let entries = self.entries_or_give_up(back);
        self.swap(out, entries);
    }

    fn swap(&mut self, out: Option<&Tuple>, entries: Vec<Tuple>) {
        for entry in self.entries_or_give_up(out) {
            let Index { order, entries: tree, .. } = &mut self.keys;
            match tree.remove(&Like(order, order.entry(&entry))) {
                Some(gone) if self.is_of_same_row(&gone, &entry) => {
                    self.entry_memory -= gone.memory()
                }
                _ => return self.give_up("its function has given two keys for the same tuple"),
            }
        }
        if self.usable().is_ok() {
            for entry in entries {
                self.entry_memory += entry.memory();
                self.entry_memory -=
                    self.keys.insert(&entry, entry.clone()).map_or(0, |it| it.memory());
            }
        }
    }
}

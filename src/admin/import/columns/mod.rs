//! Which field of a space each column or key of a file is. An error says what is wrong, and the remedy.

mod values;

use std::collections::BTreeSet;

use itertools::Itertools;

use super::Import;
use crate::admin::cells;
use crate::admin::definition::Definition;
use crate::proto::msgpack::{Encode, NIL, Preview};
use crate::storage::FieldType;
use values::Conventions;

/// A note names at most this many columns that are left out.
const MAX_NOTED_NAMES: usize = 32;

type Outcome<T> = Result<T, String>;

pub struct Columns<'a> {
    space: &'a Definition,
    options: &'a Import,
    /// This has an entry for each field.
    own: Vec<Conventions>,
    shared: Conventions,
    /// These are the fields' names, as [`letters`].
    letters: Vec<String>,
    /// The file is of a kind that programs write, and spreadsheets with a decimal point.
    pub expects_point: bool,
    /// This is the first value that has been taken for UTC.
    assumed_utc: Option<String>,
    /// This is the first value whose year has had two digits.
    assumed_century: Option<String>,
    left_out: BTreeSet<String>,
}

fn quoted(text: &str) -> String {
    Preview(Vec::new().str(text)).to_string()
}

/// "Order ID" and "orderId" are both `order_id`.
fn letters(name: &str) -> String {
    name.to_lowercase().replace(|it: char| it.is_whitespace() || "_-\"\u{feff}".contains(it), "")
}

impl<'a> Columns<'a> {
    pub fn new(space: &'a Definition, options: &'a Import) -> Self {
        let (own, shared) = (vec![Default::default(); space.def.fields.len()], Default::default());
        let letters = space.def.fields.iter().map(|field| letters(&field.name)).collect();
        Self {
            space,
            options,
            own,
            shared,
            letters,
            expects_point: true,
            assumed_utc: None,
            assumed_century: None,
            left_out: BTreeSet::new(),
        }
    }

    pub fn kind(&self, field: usize) -> FieldType {
        self.space.def.fields.get(field).map_or(FieldType::Any, |field| field.kind)
    }

    pub fn field_named(&self, name: &str) -> Option<usize> {
        let mut names = self.space.def.fields.iter().map(|field| &field.name);
        let alike = || {
            let wanted = letters(&cells::unguarded(name));
            self.letters.iter().positions(|known| *known == wanted).exactly_one().ok()
        };
        names.position(|known| known == name).or_else(alike).or_else(|| cells::position_in(name))
    }

    /// Gives the field of each name, or `None` for one that is left out.
    pub fn fields_named(&mut self, names: &[impl AsRef<str>]) -> Outcome<Vec<Option<usize>>> {
        let fields = names.iter().map(|name| self.field_named(name.as_ref())).collect_vec();
        if let Some(field) = fields.iter().flatten().duplicates().next() {
            let name = cells::name_of(&self.space.def, *field);
            return Err(format!("the field {name:?} is given twice; remove one"));
        }
        let mut absent = (0..self.own.len()).filter(|at| !fields.contains(&Some(*at)));
        if let Some(at) = fields.iter().position(Option::is_none) {
            let name = quoted(names[at].as_ref());
            // While a field has no column, an unknown name may be a misspelling of its own.
            let is_doubtful =
                self.own.is_empty() || absent.clone().any(|at| !self.space.is_bucket(at));
            if is_doubtful && !self.options.ignores_unknown {
                let known = self.names();
                return Err(format!(
                    "{name} is none of the fields, which are {known}; rename it, or import with --ignore-unknown"
                ));
            }
            let unknown = names.iter().zip(&fields).filter(|(_, field)| field.is_none());
            let room = MAX_NOTED_NAMES.saturating_sub(self.left_out.len());
            self.left_out.extend(unknown.map(|(name, _)| quoted(name.as_ref())).take(room));
        }
        match absent.find(|at| !self.space.may_omit(*at)) {
            Some(at) => Err(self.lack(at)),
            None => Ok(fields),
        }
    }

    /// Tells what has been assumed or left out.
    pub fn notes(&self) -> impl Iterator<Item = String> {
        let unknown = Some(self.left_out.iter().join(", ")).filter(|names| !names.is_empty());
        let unknown =
            unknown.map(|names| format!("left out, since the space has no such field: {names}"));
        let zone = self.assumed_utc.as_ref().map(|first| {
            format!("times without a zone, such as {first}, were taken for UTC; add one, or import with --timezone")
        });
        let century = self.assumed_century.as_ref().map(|first| {
            format!("years of two digits, as in {first}, were taken for 1969 to 2068")
        });
        unknown.into_iter().chain(zone).chain(century)
    }

    fn lack(&self, field: usize) -> String {
        let name = cells::name_of(&self.space.def, field);
        format!(
            "the field {name:?} needs a value; add it, or make the field optional with `lycosa alter-space`"
        )
    }

    pub fn names(&self) -> String {
        self.space.field_names()
    }

    pub fn is_declared(&self, field: usize) -> bool {
        field < self.own.len()
    }

    pub fn ignores_unknown(&self) -> bool {
        self.options.ignores_unknown
    }

    pub fn may_omit(&self, field: usize) -> bool {
        self.space.may_omit(field)
    }

    /// A field that lies before the last one given, and has no value, is null.
    pub fn tuple(&self, mut values: Vec<(usize, Vec<u8>)>) -> Vec<u8> {
        values.sort_unstable_by_key(|(field, _)| *field);
        let needed = self.space.def.fields.iter().rposition(|field| !field.is_nullable);
        let len = values.last().map(|(field, _)| *field).max(needed).map_or(0, |last| last + 1);
        let len = len.max(self.space.def.exact_field_count.unwrap_or(0) as usize);
        let (mut tuple, mut values) = (Vec::new(), values.iter().peekable());
        tuple.array(len);
        for at in 0..len {
            tuple.raw(values.next_if(|(field, _)| *field == at).map_or(NIL, |(_, value)| value));
        }
        tuple
    }
}

//! Calling the stored functions that a space has for its constraints and its defaults.
//!
//! A peer's rows have passed those on their author, so they need no script here.

use std::time::{Duration, Instant};

use itertools::Itertools;

use super::{Atomic, Database, RowChange, Triggers};
use crate::proto::msgpack::{self, Encode, NIL, TRUE};
use crate::proto::{Code, Dml, Error, Result, SpaceId};
use crate::storage::dml::Source;
use crate::storage::format;
use crate::storage::schema::{Constraint, FunctionId, SpaceDef, system};
use crate::storage::tuple::Tuple;
use crate::storage::update::Dialect;

/// Holding a space to a new constraint holds up the node, and may take this long.
const MIN_SCAN_TIME: Duration = Duration::from_secs(1);
const TIME_PER_TUPLE: Duration = Duration::from_micros(100);

pub struct FunctionCall {
    pub function: FunctionId,
    /// It comes before the other arguments, and has the field names of this space.
    pub tuple: Option<(SpaceId, Tuple)>,
    /// This is an array.
    pub arguments: Vec<u8>,
    /// A scan calls for each tuple of a space, under a time limit of its own. The first call for a tuple has its place in that.
    pub place_in_scan: Option<usize>,
}

impl Database {
    /// Whether a client's write to any space may need a script.
    #[inline]
    pub fn has_stored_functions(&self) -> bool {
        self.catalog.has_stored_functions()
    }

    /// Whether this write of a client needs a script.
    #[inline]
    pub fn calls_functions(&self, dml: &Dml) -> bool {
        match dml.space {
            system::SPACE => !self.new_constraints(dml).is_empty(),
            id => {
                self.has_stored_functions()
                    && self.catalog.find(id).is_some_and(|space| space.def.calls_functions())
            }
        }
    }

    /// Gives the constraints that a write to `_space` would add to a space that has tuples.
    #[cold]
    pub(super) fn new_constraints(&self, dml: &Dml) -> Vec<Constraint> {
        let change = self.preview(dml, Source::Log(Dialect::OURS)).ok().flatten();
        let def = change.and_then(|change| SpaceDef::parse(&change.new?).ok());
        let space = def.as_ref().and_then(|def| self.catalog.find(def.id));
        let Some((def, space)) = def.zip(space.filter(|space| space.len() > 0)) else {
            return Vec::new();
        };
        def.constraints.into_iter().filter(|it| !space.def.constraints.contains(it)).collect()
    }
}

impl Atomic<'_> {
    /// Gives the first value that the function returns. It may read, and may not write.
    fn call(&mut self, triggers: &dyn Triggers, call: FunctionCall) -> Result<Vec<u8>> {
        let refusal = Error::unsupported("a write from the function of a constraint or a default");
        triggers.call(Atomic { refusal: Some(refusal), ..self.reborrow() }, call)
    }

    /// Gives `dml` with the values of its space's default functions, if it lacks any.
    pub(super) fn fill_in<'a>(
        &mut self,
        triggers: &dyn Triggers,
        dml: &Dml<'a>,
    ) -> Result<Option<Dml<'a>>> {
        let def = self.data().catalog.space(dml.space)?.def.clone();
        let Some(tuple) = dml.write.offered_tuple() else { return Ok(None) };
        let mut values = Vec::new();
        for default in def.default_functions.iter().filter(|it| format::is_unset(tuple, it.field)) {
            let mut arguments = Vec::new();
            arguments
                .array(default.argument.iter().len())
                .raw(default.argument.as_deref().unwrap_or_default());
            let call = FunctionCall {
                function: default.function,
                tuple: None,
                arguments,
                place_in_scan: None,
            };
            let value = self.call(triggers, call).map_err(|error| {
                let name = self.data().catalog.function(default.function).map(|row| row.field(2));
                let name = if let Some(msgpack::Token::Str(name)) = name { name } else { b"" };
                Code::DEFAULT_FUNC_FAILED.error(format!(
                    "Error calling field default function '{}': {}",
                    String::from_utf8_lossy(name),
                    error.message
                ))
            })?;
            values.push((default.field, value));
        }
        let filled = format::filled_in(tuple, &values);
        Ok(filled.map(|tuple| Dml { space: dml.space, write: dml.write.with_tuple(tuple) }))
    }

    /// Holds the tuple that `dml` offers, and the one that it would leave, to the constraints of its space.
    pub(super) fn check_constraints(&mut self, triggers: &dyn Triggers, dml: &Dml) -> Result<()> {
        let def = self.data().catalog.space(dml.space)?.def.clone();
        if def.constraints.is_empty() {
            return Ok(());
        }
        let new = self.data().preview(dml, Source::Client(self.writer))?;
        let tuples = dml.write.offered_tuple().map(Tuple::new).into_iter();
        let tuples = tuples.chain(new.and_then(|RowChange { new, .. }| new));
        let mut tuples = tuples.dedup_by(|a, b| a.bytes() == b.bytes());
        tuples.try_for_each(|tuple| {
            self.check_tuple(triggers, (&def, &def.constraints), &tuple, None)
        })
    }

    /// Holds each tuple of the space that `definition` has just altered to the constraints that are new.
    pub(super) fn check_space(
        &mut self,
        triggers: &dyn Triggers,
        definition: &Dml,
        constraints: &[Constraint],
    ) -> Result<()> {
        let subject = Database::subject_of(definition).filter(|_| !constraints.is_empty());
        let Some(space) = subject.and_then(|id| self.data().catalog.find(id)).cloned() else {
            return Ok(());
        };
        let started = Instant::now();
        space.tuples().enumerate().try_for_each(|(place, tuple)| {
            if started.elapsed() > MIN_SCAN_TIME + TIME_PER_TUPLE * place as u32 {
                return Err(Code::TIMEOUT.error(format!(
                    "Checking the tuples of '{}' takes over {TIME_PER_TUPLE:?} for each; make the constraint's function faster",
                    space.def.name
                )));
            }
            self.check_tuple(triggers, (&space.def, constraints), tuple, Some(place))
        })
    }

    fn check_tuple(
        &mut self,
        triggers: &dyn Triggers,
        (def, constraints): (&SpaceDef, &[Constraint]),
        tuple: &Tuple,
        mut place_in_scan: Option<usize>,
    ) -> Result<()> {
        for Constraint { name, function, field } in constraints {
            let value =
                field.map(|at| msgpack::items(tuple.bytes()).nth(at as usize).unwrap_or(NIL));
            if value == Some(NIL) {
                continue;
            }
            let mut arguments = Vec::new();
            arguments.array(1 + value.iter().len()).raw(value.unwrap_or_default()).str(name);
            let tuple = field.is_none().then(|| (def.id, tuple.clone()));
            match self.call(
                triggers,
                FunctionCall {
                    function: *function,
                    tuple,
                    arguments,
                    place_in_scan: place_in_scan.take(),
                },
            ) {
                Ok(verdict) if verdict == TRUE => continue,
                Err(error) if error.code == Code::UNSUPPORTED => return Err(error),
                _ => {}
            }
            return Err(match field {
                Some(field) => Code::FIELD_CONSTRAINT_FAILED.error(format!(
                    "Check constraint '{name}' failed for field '{}'",
                    def.describe_field(*field)
                )),
                None => Code::TUPLE_CONSTRAINT_FAILED
                    .error(format!("Check constraint '{name}' failed for a tuple")),
            });
        }
        Ok(())
    }
}

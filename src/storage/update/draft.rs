//! A tuple while operations change it: a tree that is opened only along their paths.

use std::borrow::Cow;

use itertools::Itertools;

use super::compute::{compute, decimals};
use super::dialect::Extension;
use super::parse::{Action, Operation};
use super::{Dialect, OnFailure, Updated};
use crate::proto::msgpack::{self, Encode, NIL, Reader, Token};
use crate::proto::{Error, Precision, Result};
use crate::storage::field::FieldType;
use crate::storage::format::{Format, Rule};
use crate::storage::path::Step;

/// The most nil fields that one request may add to reach fields past the end.
const MAX_PADDING: usize = 1 << 20;

pub struct Draft<'a> {
    fields: Vec<Node<'a>>,
    dialect: Compatibility,
    padding: usize,
    /// The operations with a path that have been applied.
    trails: Vec<Trail>,
}

struct Trail {
    field: usize,
    steps: Vec<Step>,
    /// It may have added or removed a value.
    reshapes: bool,
}

/// Keeps track of the operations that not every release carries out alike, and of their cost.
struct Compatibility {
    dialect: Dialect,
    on_failure: OnFailure,
    is_for_client: bool,
    was_needed: bool,
    /// How many items have been moved or searched.
    work: usize,
}

impl Compatibility {
    /// An UPDATE that its release refused is in no log.
    fn ask(&mut self, extension: Extension) -> bool {
        self.was_needed = true;
        self.on_failure == OnFailure::Fail || self.dialect.allows(extension)
    }

    fn compute(&mut self, operation: &Operation, old: Token) -> Result<Vec<u8>> {
        if decimals(operation, old).next().is_none() {
            return compute(operation, old, Precision::Narrow);
        }
        let [narrow, wide] =
            [Precision::Narrow, Precision::Wide].map(|it| compute(operation, old, it));
        self.was_needed |= narrow != wide;
        // A client must not cut the digits that a later release has stored.
        let is_wide = self.dialect.precision() == Precision::Wide
            || self.is_for_client && decimals(operation, old).any(|it| !it.fits(Precision::Narrow));
        if is_wide { wide } else { narrow }
    }
}

#[derive(Clone)]
enum Node<'a> {
    Value(Cow<'a, [u8]>, State),
    Array(Vec<Node<'a>>),
    Map(Map<'a>),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Untouched,
    Assigned,
    Computed,
}

/// A map's order means nothing, but it is in the tuple's bytes, and replicas are compared by those.
/// In Tarantool a new key goes first. And once the paths of two operations part or end in one map,
/// each key that is touched goes first too, with the untouched keys that follow it.
#[derive(Clone)]
struct Map<'a> {
    pairs: Vec<Pair<'a>>,
    visits: Visits,
}

#[derive(Clone)]
struct Pair<'a> {
    key: Cow<'a, [u8]>,
    value: Node<'a>,
    /// It moves with the pairs after it, up to the next one that has this set.
    leads_run: bool,
}

#[derive(Clone)]
enum Visits {
    None,
    /// Every operation so far had this key. `at` is the pair that moves if another comes.
    Single {
        key: Box<[u8]>,
        at: Option<usize>,
        goes_deeper: bool,
    },
    Several,
}

impl<'a> Node<'a> {
    fn untouched(value: &'a [u8]) -> Self {
        Self::Value(value.into(), State::Untouched)
    }

    /// Splits an array or a map into its values.
    fn open(&mut self) -> Result<()> {
        let Self::Value(Cow::Borrowed(bytes), _) = *self else { return Ok(()) };
        let mut reader = Reader::new(bytes);
        match reader.token()? {
            Token::Array(_) => {
                *self = Self::Array(msgpack::items(bytes).map(Self::untouched).collect())
            }
            Token::Map(len) => {
                let pair = |at| {
                    Ok(Pair {
                        key: reader.value()?.into(),
                        value: Self::untouched(reader.value()?),
                        leads_run: at == 0,
                    })
                };
                *self = Self::Map(Map {
                    pairs: (0..len).map(pair).collect::<Result<_>>()?,
                    visits: Visits::None,
                });
            }
            _ => {}
        }
        Ok(())
    }

    fn encode(&self, rule: Option<&Rule>, out: &mut Vec<u8>) {
        match self {
            // A float result is as narrow as it can be, unless its field's type says otherwise.
            Self::Value(bytes, State::Computed) => {
                match (Reader::new(bytes).token(), rule.map(|rule| rule.kind)) {
                    (
                        Ok(Token::F32(value)),
                        Some(FieldType::Double | FieldType::Float { bits: 64 }),
                    ) => out.f64(value.into()),
                    (Ok(Token::F64(value)), Some(FieldType::Float { bits: 32 })) => {
                        out.f32(value as f32)
                    }
                    _ => out.raw(bytes),
                };
            }
            Self::Value(bytes, _) => _ = out.raw(bytes),
            Self::Array(items) => {
                out.array(items.len());
                (0..).zip(items).for_each(|(at, item)| {
                    item.encode(rule.and_then(|rule| rule.inner(&Step::Index(at))), out)
                });
            }
            Self::Map(map) => {
                out.map(map.pairs.len());
                for Pair { key, value, .. } in &map.pairs {
                    let rule = rule.and_then(|rule| {
                        rule.inner(&Step::Key(Reader::new(key).blob().ok()?.into()))
                    });
                    value.encode(rule, out.raw(key));
                }
            }
        }
    }
}

impl<'a> Map<'a> {
    /// Notes an operation's visit, and finds its key.
    fn visit(&mut self, key: &[u8], goes_deeper: bool) -> Option<usize> {
        let find = |pairs: &[Pair]| {
            pairs.iter().position(|pair| Reader::new(&pair.key).token() == Ok(Token::Str(key)))
        };
        match &self.visits {
            Visits::None => {
                self.visits = Visits::Single { key: key.into(), at: find(&self.pairs), goes_deeper }
            }
            Visits::Single { key: first, goes_deeper: true, .. }
                if goes_deeper && **first == *key => {}
            Visits::Single { at, .. } => {
                if let Some(at) = at.filter(|at| *at < self.pairs.len()) {
                    _ = self.bring_forward(at);
                }
                self.visits = Visits::Several;
            }
            Visits::Several => {}
        }
        let at = find(&self.pairs)?;
        Some(if self.is_shared() { self.bring_forward(at) } else { at })
    }

    fn is_shared(&self) -> bool {
        matches!(self.visits, Visits::Several)
    }

    /// Returns where the pair at `at` is afterwards.
    fn bring_forward(&mut self, at: usize) -> usize {
        if std::mem::replace(&mut self.pairs[at].leads_run, true) {
            return at;
        }
        let len = 1 + self.pairs[at + 1..].iter().take_while(|pair| !pair.leads_run).count();
        self.pairs[..at + len].rotate_right(len);
        0
    }

    fn remove(&mut self, at: usize) {
        let led_run = self.pairs.remove(at).leads_run;
        match (self.pairs.get_mut(at), &mut self.visits) {
            (Some(next), _) if led_run => next.leads_run = true,
            (None, Visits::Single { at, .. }) => *at = None,
            _ => {}
        }
    }
}

impl<'a> Draft<'a> {
    pub fn new(
        tuple: &'a [u8],
        dialect: Dialect,
        on_failure: OnFailure,
        is_for_client: bool,
    ) -> Self {
        let dialect =
            Compatibility { dialect, on_failure, is_for_client, was_needed: false, work: 0 };
        Self {
            fields: msgpack::items(tuple).map(Node::untouched).collect(),
            dialect,
            padding: 0,
            trails: Vec::new(),
        }
    }

    pub fn finish(self, format: &Format, size_hint: usize) -> Updated {
        let mut tuple = Vec::with_capacity(size_hint);
        tuple.array(self.fields.len());
        (0..)
            .zip(&self.fields)
            .for_each(|(number, field)| field.encode(format.rule(number), &mut tuple));
        Updated { tuple, is_portable: !self.dialect.was_needed }
    }

    pub fn work(&self) -> usize {
        self.dialect.work
    }

    /// Tarantool 2.6 refuses a path that repeats the only other one into its container, and has
    /// results of its own wherever one operation depends on another.
    fn apply_inside(&mut self, at: usize, operation: &Operation<'a>, path: &str) -> Result<()> {
        let field = self.fields.get_mut(at).ok_or_else(|| operation.not_found())?;
        let steps = operation.steps(path)?;
        let earlier = self.trails.iter().filter(|trail| trail.field == at);
        let is_nested =
            |trail: &Trail| trail.steps.starts_with(&steps) || steps.starts_with(&trail.steps);
        self.dialect.was_needed |=
            earlier.clone().any(|trail| trail.reshapes || operation.reshapes() || is_nested(trail));
        let neighbours = earlier.filter(|trail| trail.steps.starts_with(&steps[..steps.len() - 1]));
        if neighbours.exactly_one().is_ok_and(|trail| trail.steps == steps)
            && !self.dialect.ask(Extension::SecondChange)
        {
            return Ok(());
        }
        // A first operation that fails has not touched the field, as far as the order of keys goes.
        let unopened = matches!(field, Node::Value(..)).then(|| field.clone());
        descend(field, &steps, operation, &mut self.dialect).inspect_err(|_| {
            if let Some(unopened) = unopened {
                *field = unopened;
            }
        })?;
        self.trails.push(Trail { field: at, steps, reshapes: operation.reshapes() });
        Ok(())
    }

    pub fn apply(&mut self, operation: &Operation<'a>) -> Result<()> {
        let len = self.fields.len();
        // Counted from the end, an insertion goes after its field: -1 appends.
        let end = len + usize::from(matches!(operation.action, Action::Insert(_)));
        let at = match usize::try_from(operation.field) {
            Ok(at) => at,
            Err(_) => end
                .checked_add_signed(operation.field as isize)
                .ok_or_else(|| operation.not_found())?,
        };
        let operation = &Operation { field: at as i64, ..*operation };
        if let Some(path) = operation.path {
            return self.apply_inside(at, operation, path);
        }
        // It renumbers the fields, or overwrites one that a path has entered.
        self.dialect.was_needed |= self
            .trails
            .iter()
            .any(|trail| trail.field == at || trail.field > at && operation.reshapes());
        match operation.action {
            Action::Assign(_) | Action::Insert(_) if at > len => {
                if !self.dialect.ask(Extension::PastTheEnd) {
                    return Ok(());
                }
                self.padding += at - len;
                if self.padding > MAX_PADDING {
                    return Err(Error::unsupported(format_args!(
                        "adding more than {MAX_PADDING} nil fields in one request"
                    )));
                }
                self.fields.resize(at, Node::untouched(NIL));
            }
            Action::Delete(_) if at >= len => {
                self.dialect.was_needed = true;
                return Ok(());
            }
            _ => {}
        }
        self.dialect.work += if operation.reshapes() { len } else { 0 };
        change_item(&mut self.fields, at, operation, &mut self.dialect)
    }
}

/// Applies `operation` at the end of `path`, which has a step or more, inside `node`.
fn descend<'a>(
    node: &mut Node<'a>,
    path: &[Step],
    operation: &Operation<'a>,
    dialect: &mut Compatibility,
) -> Result<()> {
    if matches!(node, Node::Value(_, State::Assigned)) && !dialect.ask(Extension::SecondChange) {
        return Ok(());
    }
    let was_open = !matches!(node, Node::Value(..));
    node.open()?;
    dialect.work += match node {
        Node::Array(items)
            if !was_open
                || path.len() == 1
                    && matches!(operation.action, Action::Insert(_) | Action::Delete(_)) =>
        {
            items.len()
        }
        Node::Map(map) => map.pairs.len(),
        _ => 0,
    };
    let adds = matches!(operation.action, Action::Assign(_) | Action::Insert(_));
    match (node, path) {
        // Alone, this would be an error. A log can hold it, so it must mean here what it means there.
        (Node::Array(items), [Step::Index(at)])
            if was_open
                && *at as usize >= items.len()
                && matches!(operation.action, Action::Delete(_)) =>
        {
            Ok(())
        }
        (Node::Array(items), [Step::Index(at)]) => {
            change_item(items, *at as usize, operation, dialect)
        }
        (Node::Array(items), [Step::Index(at), rest @ ..]) => descend(
            items.get_mut(*at as usize).ok_or_else(|| operation.not_found())?,
            rest,
            operation,
            dialect,
        ),
        (Node::Map(map), [Step::Key(key)]) => change_pair(map, key, operation, dialect),
        (Node::Map(map), [Step::Key(key), rest @ ..]) => {
            let at = map.visit(key, true).ok_or_else(|| operation.not_found())?;
            descend(&mut map.pairs[at].value, rest, operation, dialect)
        }
        (Node::Array(_), _) if was_open => {
            Err(operation.invalid("can not update array by non-integer index"))
        }
        (Node::Map(_), _) if was_open => {
            Err(operation.invalid("can not update map by non-string key"))
        }
        (Node::Value(_, State::Computed), _) => Err(operation.not_found()),
        (_, [Step::Key(_)]) if adds => {
            Err(operation.invalid("can not access by key a non-map field"))
        }
        (_, [_]) if adds => Err(operation.invalid("can not access by index a non-array field")),
        _ => Err(operation.not_found()),
    }
}

fn change_item<'a>(
    items: &mut Vec<Node<'a>>,
    at: usize,
    operation: &Operation<'a>,
    dialect: &mut Compatibility,
) -> Result<()> {
    let len = items.len();
    match operation.action {
        Action::Insert(value) if at <= len => items.insert(at, Node::untouched(value)),
        Action::Assign(value) if at == len => items.push(Node::untouched(value)),
        _ if at >= len => return Err(operation.not_found()),
        Action::Delete(count) => _ = items.drain(at..len.min(at.saturating_add(count))),
        _ => change_value(&mut items[at], operation, dialect)?,
    }
    Ok(())
}

fn change_pair<'a>(
    map: &mut Map<'a>,
    key: &[u8],
    operation: &Operation<'a>,
    dialect: &mut Compatibility,
) -> Result<()> {
    match (operation.action, map.visit(key, false)) {
        (Action::Insert(value) | Action::Assign(value), None) => {
            let key = msgpack::encoded(|out| out.str(key));
            map.pairs.insert(0, Pair { key, value: Node::untouched(value), leads_run: true });
        }
        (Action::Insert(_), Some(_)) => return Err(operation.invalid("the key exists already")),
        (Action::Delete(2..), at) if at.is_some() || map.is_shared() => {
            return Err(operation.invalid("can delete only 1 field from a map in a row"));
        }
        (Action::Delete(_), Some(at)) => map.remove(at),
        // This is the same as past the end of an array that another operation has entered.
        (Action::Delete(_), None) if map.is_shared() => {}
        (_, None) => return Err(operation.not_found()),
        (_, Some(at)) => change_value(&mut map.pairs[at].value, operation, dialect)?,
    }
    Ok(())
}

fn change_value<'a>(
    node: &mut Node<'a>,
    operation: &Operation<'a>,
    dialect: &mut Compatibility,
) -> Result<()> {
    let (old, state) = match node {
        Node::Value(bytes, state) => (Reader::new(bytes).token()?, *state),
        Node::Array(_) | Node::Map(_) => (Token::Nil, State::Computed),
    };
    if let Action::Assign(value) = operation.action {
        *node = Node::Value(value.into(), State::Assigned);
        return Ok(());
    }
    let value = dialect.compute(operation, old)?;
    if (state == State::Untouched || dialect.ask(Extension::SecondChange))
        && (!matches!(old, Token::Bin(_)) || dialect.ask(Extension::BinarySplice))
    {
        *node = Node::Value(value.into(), State::Computed);
    }
    Ok(())
}

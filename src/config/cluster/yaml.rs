//! A YAML document as a tree, in which each value knows where it stands.

use std::collections::HashMap;
use std::sync::Arc;

use libyaml_safer::{Event, EventData, Parser, ScalarStyle};
use serde::{Serialize, Serializer};

const MAX_DEPTH: usize = 64;
/// An alias counts with all that it stands for.
const MAX_NODES: usize = 1_000_000;

#[derive(Debug, Clone, PartialEq)]
pub enum Place {
    Line(usize),
    Variable(Arc<str>),
    Default,
}

/// No text of a value is in it, since any may be a password.
#[derive(Debug)]
pub struct Mistake {
    pub place: Place,
    pub problem: String,
}

pub type Found<T> = Result<T, Mistake>;

/// A clone is cheap. A value in a map has the place of its key.
#[derive(Clone)]
pub struct Node {
    pub place: Place,
    pub value: Value,
}

#[derive(Clone)]
pub enum Value {
    Null,
    /// It had no quotes, so it may be a number or a boolean.
    Plain(Arc<str>),
    Quoted(Arc<str>),
    List(Arc<[Node]>),
    Map(Arc<[(String, Node)]>),
}

impl Place {
    pub fn mistake(&self, problem: impl Into<String>) -> Mistake {
        Mistake { place: self.clone(), problem: problem.into() }
    }
}

impl Node {
    pub fn text(&self) -> Option<&str> {
        if let Value::Plain(text) | Value::Quoted(text) = &self.value { Some(text) } else { None }
    }

    pub fn items(&self) -> &[Self] {
        if let Value::List(items) = &self.value { items } else { &[] }
    }

    pub fn entries(&self) -> &[(String, Self)] {
        if let Value::Map(entries) = &self.value { entries } else { &[] }
    }

    pub fn is_null(&self) -> bool {
        matches!(self.value, Value::Null)
    }

    pub fn get(&self, key: &str) -> Option<&Self> {
        let found = self.entries().iter().find(|(own, _)| own == key).map(|(_, node)| node);
        found.filter(|node| !node.is_null())
    }

    /// Gives the entries of a map, or of nothing at all.
    pub fn as_map(&self, name: &str) -> Found<&[(String, Self)]> {
        match self.value {
            Value::Map(_) | Value::Null => Ok(self.entries()),
            _ => Err(self
                .place
                .mistake(format!("{name} must have keys and values; check the indentation"))),
        }
    }

    /// Gives `over` on top of this. Maps are merged down to `depth` levels, and anything else is replaced.
    pub fn under(&self, over: &Self, depth: usize) -> Self {
        let (Value::Map(own), Value::Map(others), 1..) = (&self.value, &over.value, depth) else {
            return over.clone();
        };
        let mut merged: std::collections::BTreeMap<_, _> = own.iter().cloned().collect();
        for (key, node) in others.iter() {
            let node = merged.get(key).map_or(node.clone(), |own| own.under(node, depth - 1));
            merged.insert(key.clone(), node);
        }
        Self { place: over.place.clone(), value: Value::Map(merged.into_iter().collect()) }
    }

    /// Gives it with each text changed.
    pub fn with_texts(
        &self,
        change: &impl Fn(&str, &Place) -> Found<Option<String>>,
    ) -> Found<Self> {
        let value = match &self.value {
            Value::Null => Value::Null,
            Value::Plain(text) | Value::Quoted(text) => match change(text, &self.place)? {
                Some(text) => Value::Quoted(text.into()),
                None => self.value.clone(),
            },
            Value::List(items) => {
                Value::List(items.iter().map(|it| it.with_texts(change)).collect::<Found<_>>()?)
            }
            Value::Map(entries) => {
                let entry =
                    |(key, node): &(String, Self)| Ok((key.clone(), node.with_texts(change)?));
                Value::Map(entries.iter().map(entry).collect::<Found<_>>()?)
            }
        };
        Ok(Self { place: self.place.clone(), value })
    }

    /// Every option takes its value as text too, so this keeps a password such as `007` as it is.
    pub fn to_toml(&self) -> toml::Value {
        match &self.value {
            Value::Null => toml::Table::new().into(),
            Value::Plain(text) | Value::Quoted(text) => (**text).into(),
            Value::List(items) => Vec::from_iter(items.iter().map(Self::to_toml)).into(),
            Value::Map(entries) => toml::Table::from_iter(
                entries.iter().map(|(key, node)| (key.clone(), node.to_toml())),
            )
            .into(),
        }
    }
}

/// Tarantool takes only these spellings.
pub fn flag(text: &str) -> Option<bool> {
    match text {
        "true" | "yes" => Some(true),
        "false" | "no" => Some(false),
        _ => None,
    }
}

pub fn number(text: &str) -> Option<f64> {
    text.trim().parse().ok().filter(|number: &f64| number.is_finite())
}

fn whole(text: &str) -> Option<i64> {
    text.strip_prefix("0x")
        .map_or_else(|| text.parse(), |digits| i64::from_str_radix(digits, 16))
        .ok()
}

impl Serialize for Node {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        match &self.value {
            Value::Null => out.serialize_none(),
            Value::Plain(text) => match (flag(text), whole(text), number(text)) {
                (Some(flag), ..) => out.serialize_bool(flag),
                (_, Some(whole), _) => out.serialize_i64(whole),
                (.., Some(number)) => out.serialize_f64(number),
                _ => out.serialize_str(text),
            },
            Value::Quoted(text) => out.serialize_str(text),
            Value::List(items) => out.collect_seq(items.iter()),
            Value::Map(entries) => out.collect_map(entries.iter().map(|(key, node)| {
                (key.parse().map_or_else(|_| toml::Value::from(&**key), toml::Value::Integer), node)
            })),
        }
    }
}

struct Reader<'a, P> {
    parser: Parser<&'a [u8]>,
    place_of: P,
    /// Each has its count of nodes, and how deep they go.
    anchors: HashMap<String, (Node, usize, usize)>,
    count: usize,
    deepest: usize,
}

/// Gives the one document of `text`. `place_of` is given a line's number.
pub fn parse(text: &str, place_of: impl Fn(usize) -> Place) -> Found<Node> {
    // The library panics if a block scalar or an escape ends the text.
    let text = format!("{}\n", text.trim_start_matches('\u{feff}'));
    let mut parser = Parser::new();
    parser.set_input(text.as_bytes());
    let mut reader = Reader { parser, place_of, anchors: HashMap::new(), count: 0, deepest: 0 };
    let mut root: Option<Node> = None;
    loop {
        let event = reader.next()?;
        match event.data {
            EventData::StreamEnd => {
                return Ok(root.unwrap_or(Node { place: (reader.place_of)(1), value: Value::Null }));
            }
            EventData::StreamStart { .. }
            | EventData::DocumentStart { .. }
            | EventData::DocumentEnd { .. } => {}
            _ => match (reader.node(event, 0)?, &root) {
                (node, _) if node.is_null() => {}
                (node, None) => root = Some(node),
                (node, Some(_)) => {
                    return Err(node
                        .place
                        .mistake("a second document begins; remove the --- above it"));
                }
            },
        }
    }
}

impl<P: Fn(usize) -> Place> Reader<'_, P> {
    fn next(&mut self) -> Found<Event> {
        self.parser.parse().map_err(|error| {
            let line = error.problem_mark().map_or(1, |mark| mark.line as usize + 1);
            let remedy = "indent with spaces, and put quotes around a value that starts with a sign or has ': ' in it";
            (self.place_of)(line).mistake(format!("this is not YAML: {}; {remedy}", error.problem()))
        })
    }

    fn node(&mut self, event: Event, depth: usize) -> Found<Node> {
        let (place, before) = ((self.place_of)(event.start_mark.line as usize + 1), self.count);
        let outer = std::mem::replace(&mut self.deepest, depth);
        self.count += 1;
        let (anchor, value) = match event.data {
            _ if depth > MAX_DEPTH => (None, Value::Null),
            EventData::Scalar { anchor, value, style: ScalarStyle::Plain, tag, .. }
                if tag.as_deref() != Some("tag:yaml.org,2002:str") =>
            {
                match &*value {
                    "" | "~" | "null" | "Null" | "NULL" => (anchor, Value::Null),
                    text => (anchor, Value::Plain(text.into())),
                }
            }
            EventData::Scalar { anchor, value, .. } => (anchor, Value::Quoted(value.into())),
            EventData::SequenceStart { anchor, .. } => {
                (anchor, Value::List(self.children(depth)?.into()))
            }
            EventData::MappingStart { anchor, .. } => (anchor, map(self.children(depth)?)?),
            EventData::Alias { anchor } => {
                let missing = || {
                    place.mistake("this alias has no anchor above it; put quotes around a value that starts with *")
                };
                let (node, count, height) = self.anchors.get(&anchor).ok_or_else(missing)?;
                (self.count, self.deepest) = (self.count + count, depth + height);
                (None, node.value.clone())
            }
            _ => unreachable!("the parser gives a node here"),
        };
        if self.count > MAX_NODES || self.deepest > MAX_DEPTH {
            return Err(place
                .mistake(format!("the file may have {MAX_NODES} values, in {MAX_DEPTH} levels")));
        }
        let node = Node { place, value };
        let measured = (node.clone(), self.count - before, self.deepest - depth);
        self.anchors.extend(anchor.map(|anchor| (anchor, measured)));
        self.deepest = self.deepest.max(outer);
        Ok(node)
    }

    fn children(&mut self, depth: usize) -> Found<Vec<Node>> {
        let mut children = Vec::new();
        loop {
            match self.next()? {
                Event { data: EventData::SequenceEnd | EventData::MappingEnd, .. } => {
                    return Ok(children);
                }
                event => children.push(self.node(event, depth + 1)?),
            }
        }
    }
}

/// `children` has each key and then its value. The key `<<` brings in the entries of other maps.
fn map(children: Vec<Node>) -> Found<Value> {
    let (mut entries, mut brought) = (Vec::<(String, Node)>::new(), Vec::new());
    let mut keys = std::collections::HashSet::new();
    for pair in children.chunks_exact(2) {
        let (key, node) =
            (&pair[0], Node { place: pair[0].place.clone(), value: pair[1].value.clone() });
        let name = key.text().ok_or_else(|| {
            key.place.mistake("a key must be text; put quotes around a value that starts with {{")
        })?;
        match name {
            "<<" => {
                brought.extend(node.items().iter().chain([&node]).flat_map(Node::entries).cloned())
            }
            _ if keys.insert(name.to_owned()) => entries.push((name.into(), node)),
            _ => {
                return Err(key
                    .place
                    .mistake(format!("the key {name:?} comes twice; join the two")));
            }
        }
    }
    entries.extend(brought.into_iter().filter(|(key, _)| keys.insert(key.clone())));
    Ok(Value::Map(entries.into()))
}

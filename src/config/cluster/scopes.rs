//! From the file's scopes, the variables and the templates to the settings of each instance.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use itertools::Itertools;

use super::schema::{self, KEYS, Key, Meaning, OPAQUE, Shape};
use super::yaml::{self, Found, Node, Place, Value};
use crate::config::secret::read_small_file;
use crate::proto::Version;
use crate::storage::schema::is_instance_name;

const MAX_INSTANCES: usize = 4096;

pub type Variables = BTreeMap<String, String>;

/// It has each key that is set, by its path.
#[derive(Clone, Default)]
pub struct Settings(pub BTreeMap<&'static str, Node>);

#[derive(Clone)]
pub struct Instance {
    pub name: String,
    pub replicaset: String,
    pub group: String,
    pub place: Place,
    pub leader: Option<Node>,
    pub settings: Settings,
}

impl Key {
    /// Gives the value in this key's own type, as when a number stands in quotes.
    fn checked(&self, node: &Node) -> Found<Node> {
        let plain = |text: &str| Value::Plain(text.trim().to_ascii_lowercase().into());
        let (value, expected) = match (self.shape, node.text(), &node.value) {
            (_, Some(text), _)
                if text.contains("{{") && !matches!(self.shape, Shape::List | Shape::Map(_)) =>
            {
                return Ok(node.clone());
            }
            (Shape::Flag, text, _) => (
                text.filter(|it| yaml::flag(&it.trim().to_ascii_lowercase()).is_some()).map(plain),
                "true or false",
            ),
            (Shape::Number, text, _) => {
                (text.filter(|it| yaml::number(it).is_some()).map(plain), "a number, with no unit")
            }
            (Shape::Text, text, value) => (
                text.map(|_| value.clone()),
                "one value; put quotes around one that starts with {{",
            ),
            (Shape::List, _, value) => {
                (matches!(value, Value::List(_)).then(|| value.clone()), "a list, as in [a, b]")
            }
            (Shape::Map(_), ..) => return node.as_map(self.path).map(|_| node.clone()),
        };
        let value =
            value.ok_or_else(|| node.place.mistake(format!("{} must be {expected}", self.path)))?;
        Ok(Node { place: node.place.clone(), value })
    }

    /// Gives its name in `box.cfg`, under which it has a variable too.
    fn older_name(&self) -> Option<&'static str> {
        match (self.meaning, self.path) {
            (Meaning::Option(name), path) if !path.starts_with("sharding.") => Some(name),
            (_, "iproto.listen") => Some("listen"),
            (_, "replication.peers") => Some("replication"),
            (_, "replication.election_mode") => Some("election_mode"),
            (_, "snapshot.dir") => Some("memtx_dir"),
            (_, "process.work_dir") => Some("work_dir"),
            (_, "process.pid_file") => Some("pid_file"),
            (_, "process.username") => Some("username"),
            _ => None,
        }
    }

    /// A list or a map is JSON, or has commas between its items.
    fn read_variable(&self, name: &str, text: &str) -> Found<Node> {
        let place = Place::Variable(name.into());
        let node = |value| Node { place: place.clone(), value };
        let plain = |text: &str| node(Value::Plain(text.trim().into()));
        self.checked(&match self.shape {
            Shape::List | Shape::Map(_) if text.starts_with(['[', '{']) => {
                yaml::parse(text, |_| place.clone())?
            }
            Shape::List if self.path == "iproto.listen" => {
                let entry = |uri| node(Value::Map([("uri".into(), plain(uri))].into()));
                node(Value::List(text.split(',').map(entry).collect()))
            }
            Shape::List => node(Value::List(text.split(',').map(plain).collect())),
            Shape::Map(_) => {
                let entry = |pair: &str| {
                    pair.split_once('=').map(|(key, value)| (key.trim().into(), plain(value)))
                };
                let entries = text.split(',').map(entry).collect::<Option<_>>();
                node(Value::Map(
                    entries
                        .ok_or_else(|| place.mistake("it must be JSON, or KEY=VALUE,KEY=VALUE"))?,
                ))
            }
            _ => node(Value::Plain(text.into())),
        })
    }
}

impl Settings {
    fn put(&mut self, key: &Key, node: Node) {
        let depth = if let Shape::Map(depth) = key.shape { depth } else { 0 };
        let merged = self.0.get(key.path).map(|wider| wider.under(&node, depth));
        self.0.insert(key.path, merged.unwrap_or(node));
    }

    /// Gives these with the keys of `scope` on top. It has those of `own` for itself.
    fn within(&self, scope: &Node, name: &str, own: &[&str]) -> Found<Self> {
        let mut settings = self.clone();
        let mut entries = scope.as_map(name)?.iter().filter(|(key, _)| !own.contains(&&**key));
        entries.try_for_each(|(key, node)| settings.read(key, node)).map(|()| settings)
    }

    fn read(&mut self, path: &str, node: &Node) -> Found<()> {
        match schema::key(path) {
            Some(_) if node.is_null() => Ok(()),
            Some(key) => key.checked(node).map(|node| self.put(key, node)),
            None if schema::is_section(path) => node
                .as_map(path)?
                .iter()
                .try_for_each(|(key, node)| self.read(&format!("{path}.{key}"), node)),
            None => Err(node.place.mistake(match path {
                "groups" | "replicasets" | "instances" | "leader" | "bootstrap_leader" => {
                    format!("{path} does not belong at this level; check the indentation")
                }
                _ => format!("unknown key {path:?}; did you mean '{}'?", schema::nearest(path)),
            })),
        }
    }

    /// `TT_WAL_MODE` goes before the file's `wal.mode`, and that before `TT_WAL_MODE_DEFAULT`.
    pub fn with_variables(&self, variables: &Variables) -> Found<Self> {
        if let Some(name) = ["TT_READ_ONLY", "TT_LOG"]
            .into_iter()
            .find(|name| variables.get(*name).is_some_and(|it| !it.is_empty()))
        {
            return Err(Place::Variable(name.into()).mistake(
                "it does not go with a YAML file; set TT_DATABASE_MODE or TT_LOG_TO instead",
            ));
        }
        let mut settings = Self::default();
        for key in KEYS {
            let name = format!("TT_{}", key.path.replace('.', "_").to_ascii_uppercase());
            let read = |name: String| {
                let text = variables.get(&name).filter(|text| !text.is_empty());
                text.map(|text| key.read_variable(&name, text)).transpose()
            };
            let older = key
                .older_name()
                .map(|name| read(format!("TT_{}", name.to_ascii_uppercase())))
                .transpose()?;
            let layers = [
                read(format!("{name}_DEFAULT"))?,
                self.0.get(key.path).cloned(),
                older.flatten(),
                read(name)?,
            ];
            layers.into_iter().flatten().for_each(|node| settings.put(key, node));
        }
        Ok(settings)
    }
}

/// Whether a condition such as `tarantool_version >= 3.1.0 && tarantool_version < 4.0.0` holds.
fn holds(condition: &str) -> Option<bool> {
    let version = |word: &str| {
        if word == "tarantool_version" { Some(Version::OURS) } else { Version::parse(word) }
    };
    let compare = |text: &str| {
        let (left, rest) = text.split_at(text.find(['<', '>', '=', '!'])?);
        let (sign, right) = rest.split_at(rest.find(|c| !"<>=!".contains(c))?);
        let order = version(left.trim())?.cmp(&version(right.trim())?);
        let signs = [
            ("<", order.is_lt()),
            ("<=", order.is_le()),
            (">", order.is_gt()),
            (">=", order.is_ge()),
            ("==", order.is_eq()),
            ("!=", order.is_ne()),
        ];
        signs.into_iter().find(|(own, _)| *own == sign).map(|(_, holds)| holds)
    };
    let all = |text: &str| text.split("&&").map(compare).fold_options(true, |a, b| a && b);
    condition.split("||").map(all).fold_options(false, |a, b| a || b)
}

/// Gives the root with each section of `conditional` that holds for the release which lycosa behaves as.
fn with_conditionals(root: &Node) -> Found<Node> {
    let sections = root.get("conditional").map_or(&[][..], Node::items);
    sections.iter().try_fold(root.clone(), |root, section| {
        match section.get("if").and_then(Node::text).and_then(holds) {
            Some(true) => Ok(root.under(section, usize::MAX)),
            Some(false) => Ok(root),
            None => Err(section.place.mistake("each section needs an if that compares tarantool_version with a release, joined by && and ||")),
        }
    })
}

fn members<'a>(scope: &'a Node, kind: &str) -> Found<&'a [(String, Node)]> {
    let members = scope.get(kind).map_or(Ok(&[][..]), |node| node.as_map(kind))?;
    match members.iter().find(|(name, _)| !is_instance_name(name)) {
        Some((name, node)) => Err(node.place.mistake(format!(
            "the name {name:?} must be up to 63 small ASCII letters, digits, '-' and '_', and start with a letter"
        ))),
        None => Ok(members),
    }
}

pub fn instances(root: &Node) -> Found<BTreeMap<String, Instance>> {
    let (root, mut instances) = (with_conditionals(root)?, BTreeMap::new());
    let global = Settings::default().within(&root, "the file", &["groups", "conditional", "if"])?;
    for (group, scope) in members(&root, "groups")? {
        let of_group = global.within(scope, group, &["replicasets"])?;
        for (replicaset, scope) in members(scope, "replicasets")? {
            let of_set =
                of_group.within(scope, replicaset, &["instances", "leader", "bootstrap_leader"])?;
            for (name, own) in members(scope, "instances")? {
                let instance = Instance {
                    name: name.clone(),
                    replicaset: replicaset.clone(),
                    group: group.clone(),
                    place: own.place.clone(),
                    leader: scope.get("leader").cloned(),
                    settings: of_set.within(own, name, &[])?,
                };
                if instances.insert(name.clone(), instance).is_some() {
                    return Err(own.place.mistake(format!("a second instance is named '{name}'")));
                } else if instances.len() > MAX_INSTANCES {
                    return Err(own
                        .place
                        .mistake(format!("the file may have {MAX_INSTANCES} instances")));
                }
            }
        }
    }
    Ok(instances)
}

impl Instance {
    /// Gives the values of `config.context`. A file's path starts at `directory`, without which files are left out.
    pub fn context(&self, variables: &Variables, directory: Option<&Path>) -> Found<Variables> {
        let entries = self.settings.0.get("config.context").map_or(&[][..], Node::entries);
        let read = |(name, source): &(String, Node)| {
            let source = self.expand(source, &Variables::new())?;
            let text = |key| source.get(key).and_then(Node::text);
            let value = match (text("from"), text("env"), text("file")) {
                (Some("env"), Some(variable), _) => variables
                    .get(variable)
                    .cloned()
                    .ok_or_else(|| format!("the variable {variable} is not set")),
                (Some("file"), _, Some(path)) => {
                    read_small_file("file", &directory.unwrap_or(Path::new("")).join(path))
                        .map(|bytes| String::from_utf8_lossy(&bytes).into_owned())
                }
                _ => Err("it needs 'from: env' and env, or 'from: file' and file".into()),
            };
            let value = value.map_err(|problem| {
                source.place.mistake(format!("config.context.{name}: {problem}"))
            })?;
            let strips = text("rstrip").and_then(yaml::flag).unwrap_or_default();
            Ok((name.clone(), if strips { value.trim_end().into() } else { value }))
        };
        let is_wanted =
            |(_, source): &&(String, Node)| directory.is_some() || source.get("file").is_none();
        entries.iter().filter(is_wanted).map(read).collect()
    }

    /// Fills in each `{{ name }}`.
    pub fn expand(&self, node: &Node, context: &Variables) -> Found<Node> {
        node.with_texts(&|text, place| {
            let (mut filled, mut rest) = (String::new(), text);
            while let Some((before, (name, after))) = rest.split_once("{{").and_then(|(before, rest)| Some((before, rest.split_once("}}")?))) {
                let value = match name.trim() {
                    "instance_name" => Some(&self.name),
                    "replicaset_name" => Some(&self.replicaset),
                    "group_name" => Some(&self.group),
                    name => name.strip_prefix("context.").and_then(|name| context.get(name)),
                };
                let unknown = "a template must name instance_name, replicaset_name, group_name, or context.NAME with a NAME from config.context";
                filled.extend([before, value.ok_or_else(|| place.mistake(unknown))?]);
                rest = after;
            }
            Ok((rest.len() < text.len()).then(|| filled + rest))
        })
    }

    /// Gives a key's value or its default, with the templates filled in.
    pub fn value(&self, key: &Key, context: &Variables) -> Found<Option<Node>> {
        let default = match key.meaning {
            Meaning::Own(text) if !text.is_empty() => {
                Some(Node { place: Place::Default, value: Value::Plain(Arc::from(text)) })
            }
            _ => None,
        };
        match self.settings.0.get(key.path).cloned().or(default) {
            Some(node) if !OPAQUE.contains(&key.path) => {
                key.checked(&self.expand(&node, context)?).map(Some)
            }
            node => Ok(node),
        }
    }
}

//! Tarantool 3's `config.yaml`, which describes every instance of a cluster. It maps onto the one table of options.

mod options;
mod schema;
mod scopes;
mod yaml;

use std::collections::BTreeMap;
use std::fmt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Serialize;

use super::sources::read_text;
use super::{Config, ConfigError};
use scopes::{Instance, Variables};
use yaml::{Found, Mistake, Node, Place};

/// The file, as one instance has read it.
pub struct Cluster {
    pub path: PathBuf,
    /// No other reading has it.
    pub serial: u64,
    own: String,
    instances: BTreeMap<String, Instance>,
    /// Tarantool fills in the other instances' templates from this one's context too.
    context: Variables,
    /// Relative paths start here.
    work_dir: PathBuf,
}

/// What the file says about the process, which is for the binary to carry out.
#[derive(Debug)]
pub struct Process {
    /// The process is to run in this directory, which may not exist yet. The other paths start there.
    pub work_dir: PathBuf,
    /// It is to hold the id of the process.
    pub pid_file: PathBuf,
    /// The console's socket, and often others, are to be in this directory.
    pub run_dir: PathBuf,
    /// The log goes here instead of to standard error.
    pub log_file: Option<PathBuf>,
    /// Each names a key that has no effect.
    pub warnings: Vec<String>,
}

/// An instance, as the module `config` shows it.
#[derive(Serialize)]
pub struct Description<'a> {
    instance_name: &'a str,
    replicaset_name: &'a str,
    group_name: &'a str,
}

impl<'a> From<&'a Instance> for Description<'a> {
    fn from(Instance { name, replicaset, group, .. }: &'a Instance) -> Self {
        Self { instance_name: name, replicaset_name: replicaset, group_name: group }
    }
}

/// It holds passwords.
impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cluster").field("path", &self.path).finish_non_exhaustive()
    }
}

impl Mistake {
    fn in_file(self, path: &Path) -> ConfigError {
        let Self { place, problem } = self;
        match place {
            Place::Variable(name) => ConfigError::Variable { name: name.to_string(), problem },
            Place::Line(line) => ConfigError::File { path: path.into(), line: Some(line), problem },
            Place::Default => ConfigError::File { path: path.into(), line: None, problem },
        }
    }
}

impl Config {
    /// Sets the options of the instance `name` from Tarantool 3's file and from the `TT_*` variables. The process was
    /// started in `directory`.
    #[doc(hidden)]
    pub fn read_cluster_file(
        &mut self,
        (path, directory): (&Path, &Path),
        name: Option<&str>,
        variables: BTreeMap<String, String>,
    ) -> Result<Process, ConfigError> {
        let text = read_text(path)?;
        let cluster = Cluster::read((path, directory), &text, name, &variables)
            .map_err(|it| it.in_file(path))?;
        let process = cluster.configure(self).map_err(|it| it.in_file(path))?;
        self.cluster = Some(Arc::new(cluster));
        Ok(process)
    }

    /// Takes the file's new reading from `after`.
    pub(super) fn follow_cluster(&mut self, after: &Self) -> crate::proto::Result<()> {
        let has_code = |config: &Self| {
            config.app.is_some() || config.cluster.as_ref().is_some_and(|it| it.has_code())
        };
        // Whether Lua is a sandbox is decided once.
        if has_code(self) != has_code(after) {
            return Err(crate::proto::Code::RELOAD_CFG.error(
                "A node cannot get its first app or role, or lose its last; restart it for that",
            ));
        }
        self.cluster.clone_from(&after.cluster);
        Ok(())
    }
}

impl Cluster {
    fn read(
        (path, directory): (&Path, &Path),
        text: &str,
        name: Option<&str>,
        variables: &Variables,
    ) -> Found<Self> {
        let mut instances = scopes::instances(&yaml::parse(text, Place::Line)?)?;
        let names = Vec::from_iter(instances.keys().take(32).cloned()).join(", ");
        let own = name.and_then(|name| instances.get_mut(name)).ok_or_else(|| {
            Place::Default.mistake(match names.is_empty() {
                true => {
                    "it has no instance; each stands under groups.NAME.replicasets.NAME.instances"
                        .into()
                }
                false => format!("give --name with one of its instances: {names}"),
            })
        })?;
        own.settings = own.settings.with_variables(variables)?;
        let work_dir = own.value(key("process.work_dir"), &own.context(variables, None)?)?;
        let work_dir = directory.join(work_dir.as_ref().and_then(Node::text).unwrap_or_default());
        let (context, own) = (own.context(variables, Some(&work_dir))?, own.name.clone());
        Ok(Self {
            path: path.into(),
            serial: crate::storage::serial::next(),
            own,
            instances,
            context,
            work_dir,
        })
    }

    fn own(&self) -> &Instance {
        &self.instances[&self.own]
    }

    fn value(&self, instance: &Instance, path: &str) -> Found<Option<Node>> {
        instance.value(key(path), &self.context)
    }

    /// Whether it names an application or a role.
    pub fn has_code(&self) -> bool {
        let settings = &self.own().settings.0;
        settings.contains_key("app.file")
            || settings.contains_key("app.module")
            || settings.get("roles").is_some_and(|roles| !roles.items().is_empty())
    }

    pub fn own_name(&self) -> &str {
        &self.own
    }

    pub fn own_description(&self) -> Description<'_> {
        self.own().into()
    }

    pub fn descriptions(&self) -> BTreeMap<&str, Description<'_>> {
        self.instances.iter().map(|(name, instance)| (&**name, instance.into())).collect()
    }

    /// Gives every key's path, with the instance's value or else the default, encoded.
    pub fn values_of(&self, name: &str) -> Result<Vec<u8>, String> {
        let instance =
            self.instances.get(name).ok_or_else(|| format!("Unknown instance {name:?}"))?;
        let default = |key: &schema::Key| {
            let schema::Meaning::Option(name) = key.meaning else { return None };
            let option =
                Config::OPTIONS.iter().find(|it| it.name == name && !it.default.is_empty())?;
            Some(Node { place: Place::Default, value: yaml::Value::Plain(option.default.into()) })
        };
        let entry = |key: &schema::Key| {
            Ok((key.path, instance.value(key, &self.context)?.or_else(|| default(key))))
        };
        let values: Found<Vec<_>> = schema::KEYS.iter().map(entry).collect();
        Ok(crate::proto::msgpack::serialize(
            &values.map_err(|it| it.in_file(&self.path).to_string())?,
        ))
    }

    /// Gives how the instance is reached by a `peer` or by `sharding`, encoded.
    pub fn address_of(&self, name: &str, kind: &str) -> Result<Vec<u8>, String> {
        let instance =
            self.instances.get(name).ok_or_else(|| format!("Unknown instance {name:?}"))?;
        let address = self.advertised(instance, kind == "sharding");
        Ok(crate::proto::msgpack::serialize(
            &address.map_err(|it| it.in_file(&self.path).to_string())?,
        ))
    }
}

fn key(path: &str) -> &'static schema::Key {
    schema::key(path).expect("the code names only keys of the table")
}

#[cfg(test)]
mod tests;

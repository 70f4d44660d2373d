//! Putting a node's options and procedures together.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::error::Cause;
use super::{Node, NodeError};
use crate::config::{Config, ConfigError, Identification};
use crate::proto::InstanceUuid;
use crate::typed::{self, Conflict, Hooks, Resolution, Transaction};

/// The options and procedures of a node that is yet to start. A mistake in them is reported by
/// [`start`](Self::start).
///
/// Get one from [`Node::builder`], or from a [`Config`] that a file or the environment has filled.
#[must_use]
pub struct Builder {
    config: Config,
    hooks: Hooks,
    has_views: bool,
    /// The first.
    mistake: Option<Cause>,
}

impl From<Config> for Builder {
    fn from(config: Config) -> Self {
        Self { config, hooks: Hooks::default(), has_views: true, mistake: None }
    }
}

impl Builder {
    /// Sets where the node keeps its files. It is created if need be, and locked while the node runs.
    pub fn data_dir(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.set_data_dir(path.into());
        self
    }

    /// Keeps no files at all. Alone, the node starts empty each time; as an
    /// [`anonymous`](Self::anonymous) replica, it fetches the data anew.
    pub fn in_memory(self) -> Self {
        self.option("in_memory", true)
    }

    /// Sets where clients and replicas connect, such as `127.0.0.1:3301`, with commas between several. With port 0,
    /// [`Node::addresses`] tells which it got.
    pub fn listen(self, address: impl fmt::Display) -> Self {
        self.option("listen", address)
    }

    /// The peers to follow, each as `user:password@host:port`. An empty node joins one of them.
    pub fn replication(self, addresses: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.with(|config| config.set_list("replication", addresses))
    }

    /// Follows without taking one of the replica set's 31 ids, and so takes no writes.
    pub fn anonymous(self) -> Self {
        self.option("replication_anon", true)
    }

    /// Holds only these spaces, on an [`anonymous`](Self::anonymous) replica.
    pub fn only(mut self, spaces: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        self.config.replication_spaces =
            spaces.into_iter().map(|space| space.as_ref().to_owned()).collect();
        self
    }

    /// Makes the node a storage of a sharded cluster, as the member with the key `id`: a UUID, or else a name.
    /// `replicasets` is vshard's map of that name, in any form that serde can give it.
    ///
    /// The node's addresses and its role follow from its entry, unless they are set outright.
    ///
    /// ```
    /// let replicasets = serde_json::json!({
    ///     "a": {"replicas": {"a1": {"uri": "storage:secret@db1:3301", "master": true}}},
    ///     "b": {"replicas": {"b1": {"uri": "storage:secret@db2:3301", "master": true}}},
    /// });
    /// let builder = lycosa::Node::builder().data_dir("a1").sharding(&replicasets, "a1");
    /// ```
    pub fn sharding(self, replicasets: &impl Serialize, id: &str) -> Self {
        let (mode, option) = match id.parse::<InstanceUuid>() {
            Ok(_) => (Identification::Uuid, "instance_uuid"),
            Err(_) => (Identification::Name, "instance_name"),
        };
        let text = serde_json::to_string(replicasets).unwrap_or_else(|error| error.to_string());
        self.option("sharding", text).option("identification_mode", mode.name()).option(option, id)
    }

    /// The password that `admin` gets if this node founds a replica set.
    pub fn admin_password(mut self, password: impl Into<String>) -> Self {
        self.config.set_admin_password(password);
        self
    }

    /// Sets any of [`Config::OPTIONS`], as in `.option("wal_mode", "fsync")`.
    pub fn option(self, name: &str, value: impl fmt::Display) -> Self {
        self.with(|config| config.set(name, &value.to_string()))
    }

    /// Lets clients CALL `body` under `name`, and [`Handle::call`](crate::Handle::call) run it from any member.
    ///
    /// The arguments are read as a row is, so take a Rust tuple or a struct. A call needs the right to
    /// [call it](crate::schema::Grant::call), and is one [`Transaction`] with the caller's rights. If it fails
    /// or panics, that call is undone and its client told, and nothing else is affected.
    ///
    /// ```
    /// use lycosa::{Error, Node, Space, Update};
    ///
    /// const ACCOUNTS: Space<(u64, i64)> = Space::new("accounts");
    ///
    /// let builder = Node::builder().procedure("withdraw", |transaction, (id, amount): (u64, u32)| {
    ///     match transaction.update(ACCOUNTS, id, Update::new().subtract(1, amount))?.row()? {
    ///         Some((_, balance @ 0..)) => Ok(balance),
    ///         _ => Err(Error::abort("no such account, or not enough in it")),
    ///     }
    /// });
    /// ```
    pub fn procedure<A: DeserializeOwned, R: Serialize>(
        mut self,
        name: &str,
        body: impl Fn(&mut Transaction, A) -> typed::Result<R> + Send + Sync + 'static,
    ) -> Self {
        if name.starts_with("box.")
            || self.hooks.procedures.insert(name.to_owned(), typed::procedure(body)).is_some()
        {
            self.mistake.get_or_insert(Cause::ProcedureName(name.to_owned()));
        }
        self
    }

    /// Runs this Lua script once the node has loaded. It can call each [`procedure`](Self::procedure) by its name.
    ///
    /// If the script fails or calls `os.exit`, the node stops, and the process goes on. With a script, Lua may use the
    /// host's files, processes and sockets, and so may each client that has the right to EVAL.
    #[cfg(feature = "lua")]
    pub fn app(mut self, path: impl Into<PathBuf>) -> Self {
        self.config.app = Some(path.into());
        self
    }

    /// This is like [`app`](Self::app), for a script that is in no file. Errors call it `name`.
    ///
    /// ```
    /// let builder = lycosa::Node::builder()
    ///     .procedure("double", |_, (number,): (u64,)| Ok(2 * number))
    ///     .script("init.lua", "function quadruple(number) return double(double(number)) end");
    /// ```
    #[cfg(feature = "lua")]
    pub fn script(mut self, name: impl Into<String>, source: impl Into<String>) -> Self {
        self.hooks.script = Some((name.into(), source.into()));
        self
    }

    /// Lets `decide` settle each row from another master whose key is taken here, and each that would override a write
    /// here or be overridden by one. If it fails or panics, the link stops. Conflicts in system spaces do not come to it.
    ///
    /// Each master meets the other's row, and the outcome is not sent back. So they end equal only if `decide`
    /// picks the same row whichever of the two is `local`. It runs on the thread that does all the writes.
    ///
    /// ```
    /// use lycosa::{Node, Resolution};
    ///
    /// let builder = Node::builder().on_conflict(|conflict| {
    ///     // The higher version wins, and then the greater text.
    ///     let (local, remote): ((u64, u64, String), _) = (conflict.local.decode()?, conflict.remote.decode()?);
    ///     Ok(if local < remote { Resolution::TakeRemote } else { Resolution::KeepLocal })
    /// });
    /// ```
    pub fn on_conflict(
        mut self,
        decide: impl Fn(&Conflict) -> typed::Result<Resolution> + Send + Sync + 'static,
    ) -> Self {
        self.hooks.resolver = Some(typed::resolver(decide));
        self
    }

    /// For `config:reload()` in `lycosa run`.
    #[doc(hidden)]
    pub fn on_reload(
        mut self,
        reload: impl Fn(crate::typed::Reloaded) + Send + Sync + 'static,
    ) -> Self {
        self.hooks.reload = Some(Box::new(reload));
        self
    }

    /// Makes a node that is read only over its sockets or in transactions. It saves the time and memory of keeping
    /// [`View`](crate::View)s and change streams possible; asking for either is then an error.
    pub fn without_views(self) -> Self {
        Self { has_views: false, ..self }
    }

    /// Locks the data directory, binds the addresses, and returns while the node loads on threads of
    /// its own. It needs no runtime.
    pub fn start(self) -> Result<Node, NodeError> {
        let Self { config, hooks, has_views, mistake } = self;
        mistake
            .map_or_else(|| Node::launch(config, hooks, has_views, None), Err)
            .map_err(NodeError::new)
    }

    fn with(mut self, change: impl FnOnce(&mut Config) -> Result<(), ConfigError>) -> Self {
        if let Err(mistake) = change(&mut self.config) {
            self.mistake.get_or_insert(mistake.into());
        }
        self
    }
}

impl fmt::Debug for Builder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Builder").field("config", &self.config).finish_non_exhaustive()
    }
}

//! From the settings of an instance, and those of its peers, to the node's options.

use std::path::{Path, PathBuf};

use serde::Serialize;
use toml::{Table, Value};

use super::schema::{KEYS, Meaning};
use super::scopes::Instance;
use super::yaml::{self, Found, Node, Place};
use super::{Cluster, Process};
use crate::config::{Address, Config, ConfigError, Endpoint, credentials, values};

/// How one instance is reached by the others.
#[derive(Serialize)]
pub struct Advertised {
    uri: String,
    login: Option<String>,
    password: Option<String>,
    params: Option<Node>,
}

impl Advertised {
    fn to_toml(&self) -> Value {
        let uri = match (&self.login, &self.password) {
            (Some(login), Some(password)) => format!("{login}:{password}@{}", self.uri),
            (Some(login), None) => format!("{login}@{}", self.uri),
            (None, _) => self.uri.clone(),
        };
        let parameters = self.params.iter().map(|params| ("params".into(), params.to_toml()));
        Table::from_iter(parameters.chain([("uri".into(), uri.into())])).into()
    }
}

fn text_of(node: Option<&Node>) -> Option<String> {
    node?.text().map(String::from)
}

/// Nobody can connect to every interface, or to any port.
fn is_reachable(uri: &str) -> bool {
    match uri.parse().map(|address: Address| address.endpoint) {
        Ok(Endpoint::Tcp { host, port }) => {
            port != 0 && !matches!(host.as_deref(), Some("0.0.0.0" | "::"))
        }
        _ => true,
    }
}

fn set(
    config: &mut Config,
    option: &str,
    value: impl Into<Value>,
    (path, place): (&str, &Place),
) -> Found<()> {
    config.set_value(option, Some(&value.into())).map(drop).map_err(|error| match error {
        ConfigError::Invalid { problem, .. } => place.mistake(format!("{path}: {problem}")),
        other => place.mistake(other.to_string()),
    })
}

impl Cluster {
    pub(super) fn configure(&self, config: &mut Config) -> Found<Process> {
        let (own, mut warnings) = (self.own(), Vec::new());
        for key in KEYS {
            let Some(node) = own.value(key, &self.context)? else { continue };
            match key.meaning {
                Meaning::Option(option) => {
                    set(config, option, node.to_toml(), (key.path, &node.place))?
                }
                Meaning::Own(_) => {}
                Meaning::Unused(reason) => warnings.push(self.warning(&node, key.path, reason)),
                Meaning::Refused(remedy) => {
                    return Err(node
                        .place
                        .mistake(format!("{} cannot be used: {remedy}", key.path)));
                }
            }
        }
        set(config, "instance_name", &*own.name, ("its name", &own.place))?;
        set(config, "replicaset_name", &*own.replicaset, ("its replica set", &own.place))?;
        let listen = self.value(own, "iproto.listen")?;
        let place = listen.as_ref().map_or(&own.place, |node| &node.place);
        set(
            config,
            "listen",
            listen.as_ref().map_or("".into(), Node::to_toml),
            ("iproto.listen", place),
        )?;
        self.configure_files(config)?;
        self.configure_credentials(config)?;
        self.configure_peers(config)?;
        self.configure_role(config)?;
        self.configure_sharding(config)?;
        self.process(warnings)
    }

    fn warning(&self, node: &Node, path: &str, reason: &str) -> String {
        node.place
            .mistake(format!("{path} has no effect here: {reason}"))
            .in_file(&self.path)
            .to_string()
    }

    fn text(&self, instance: &Instance, path: &str) -> Found<Option<String>> {
        Ok(text_of(self.value(instance, path)?.as_ref()))
    }

    fn is_on(&self, instance: &Instance, path: &str) -> Found<bool> {
        Ok(self.text(instance, path)?.and_then(|text| yaml::flag(&text)).unwrap_or_default())
    }

    /// Gives the place of one of this instance's keys, or else its own.
    fn place_of(&self, path: &str) -> &Place {
        self.own().settings.0.get(path).map_or(&self.own().place, |node| &node.place)
    }

    fn members_of<'a>(&'a self, replicaset: &'a str) -> impl Iterator<Item = &'a Instance> {
        self.instances.values().filter(move |it| it.replicaset == replicaset)
    }

    fn configure_files(&self, config: &mut Config) -> Found<()> {
        let [snapshots, xlogs] =
            ["snapshot.dir", "wal.dir"].map(|path| self.text(self.own(), path));
        let (snapshots, xlogs) = (snapshots?.unwrap_or_default(), xlogs?.unwrap_or_default());
        let whole = |path| PathBuf::from_iter(self.work_dir.join(Path::new(path)).components());
        // Ignoring one would hide rows from this node now, or from a Tarantool that takes its place later.
        if whole(&snapshots) != whole(&xlogs) {
            let path = if self.own().settings.0.contains_key("wal.dir") {
                "wal.dir"
            } else {
                "snapshot.dir"
            };
            return Err(self.place_of(path).mistake(
                "lycosa keeps its xlogs beside its snapshots; stop the instance, move them into one directory, and make that both wal.dir and snapshot.dir",
            ));
        }
        set(config, "data_dir", snapshots, ("snapshot.dir", self.place_of("snapshot.dir")))
    }

    fn configure_credentials(&self, config: &mut Config) -> Found<()> {
        let sections = ["users", "roles"].map(|name| {
            Ok(self
                .value(self.own(), &format!("credentials.{name}"))?
                .map(|node| (name.to_owned(), node)))
        });
        let sections = sections.into_iter().filter_map(Result::transpose).collect::<Found<_>>()?;
        let root = Node { place: Place::Default, value: yaml::Value::Map(sections) };
        let Err(mistake) = credentials::parse(&root.to_toml()) else {
            return set(config, "credentials", root.to_toml(), ("credentials", &root.place));
        };
        let deepest = mistake.path.iter().fold(&root, |node, key| node.get(key).unwrap_or(node));
        Err(deepest.place.mistake(format!("credentials.{}", mistake.describe())))
    }

    /// For sharding, an instance that advertises nothing for that is reached as by its peers.
    pub(super) fn advertised(
        &self,
        instance: &Instance,
        is_for_sharding: bool,
    ) -> Found<Option<Advertised>> {
        let sharding =
            self.value(instance, "iproto.advertise.sharding")?.filter(|_| is_for_sharding);
        let given = sharding.or(self.value(instance, "iproto.advertise.peer")?);
        let is_known = |key: &str| ["uri", "login", "password", "params"].contains(&key);
        if let Some((key, node)) =
            given.iter().flat_map(Node::entries).find(|(key, _)| !is_known(key))
        {
            return Err(node.place.mistake(format!(
                "unknown key {key:?}; the keys are uri, login, password and params"
            )));
        }
        let field = |name| given.as_ref().and_then(|node| node.get(name));
        let listen = self.value(instance, "iproto.listen")?;
        let is_usable =
            |entry: &&Node| entry.get("uri").and_then(Node::text).is_some_and(is_reachable);
        let entry = given
            .iter()
            .find(|node| node.get("uri").is_some())
            .or(listen.iter().flat_map(Node::items).find(is_usable));
        let Some((uri, params)) =
            entry.and_then(|entry| Some((text_of(entry.get("uri"))?, entry.get("params"))))
        else {
            return Ok(None);
        };
        let (login, users) = (text_of(field("login")), self.value(instance, "credentials.users")?);
        let declared = login.as_ref().and_then(|login| users.as_ref()?.get(login)?.get("password"));
        let password = text_of(field("password").or(declared));
        Ok(Some(Advertised { uri, login, password, params: params.cloned() }))
    }

    fn address(&self, instance: &Instance, is_for_sharding: bool) -> Found<Advertised> {
        self.advertised(instance, is_for_sharding)?.ok_or_else(|| {
            instance.place.mistake(format!(
                "nobody can reach '{}'; give it an iproto.listen with a host and a port, or an iproto.advertise.peer.uri",
                instance.name
            ))
        })
    }

    fn configure_peers(&self, config: &mut Config) -> Found<()> {
        let own = self.own();
        if self.is_on(own, "isolated")? {
            return Err(self
                .place_of("isolated")
                .mistake("isolated cannot be used; stop the instance instead"));
        }
        if let Some(peers) = self.value(own, "replication.peers")? {
            return set(
                config,
                "replication",
                peers.to_toml(),
                ("replication.peers", &peers.place),
            );
        }
        let mut peers = Vec::new();
        for member in self
            .members_of(&own.replicaset)
            .filter(|_| self.members_of(&own.replicaset).nth(1).is_some())
        {
            if !self.is_on(member, "replication.anon")? && !self.is_on(member, "isolated")? {
                let address = self.address(member, false)?.to_toml();
                values::addresses(&address).map_err(|problem| {
                    member.place.mistake(format!("the address of '{}': {problem}", member.name))
                })?;
                peers.push(address);
            }
        }
        set(config, "replication", peers, ("its peers", &own.place))
    }

    /// Sets `read_only` and `election_mode`.
    fn configure_role(&self, config: &mut Config) -> Found<()> {
        let own = self.own();
        let (mode, election) =
            (self.text(own, "database.mode")?, self.text(own, "replication.election_mode")?);
        let failover =
            self.text(own, "replication.failover")?.unwrap_or_default().to_ascii_lowercase();
        let is_anonymous = self.is_on(own, "replication.anon")?;
        let excess = |path: &str, place: &Place, wanted: &str| {
            Err(place.mistake(format!("{path} goes with 'replication.failover: {wanted}', and that is '{failover}'; remove one of the two")))
        };
        let is_writable = match (&*failover, &mode, &own.leader) {
            ("supervised", ..) => {
                return Err(self
                    .place_of("replication.failover")
                    .mistake("lycosa has no failover coordinator; use 'election' or 'manual'"));
            }
            ("manual" | "election", Some(_), _) => {
                return excess("database.mode", self.place_of("database.mode"), "off");
            }
            ("off" | "election", _, Some(leader)) => {
                return excess("leader", &leader.place, "manual");
            }
            ("off" | "manual", ..) if election.as_deref().is_some_and(|mode| mode != "off") => {
                return excess(
                    "replication.election_mode",
                    self.place_of("replication.election_mode"),
                    "election",
                );
            }
            ("off", None, _) => !is_anonymous && self.members_of(&own.replicaset).count() == 1,
            ("off", Some(mode), _) => {
                values::one_of(&(**mode).into(), &[("rw", true), ("ro", false)]).map_err(
                    |problem| {
                        self.place_of("database.mode").mistake(format!("database.mode: {problem}"))
                    },
                )?
            }
            ("manual", _, Some(leader))
                if !self.members_of(&own.replicaset).any(|it| Some(&*it.name) == leader.text()) =>
            {
                return Err(leader
                    .place
                    .mistake(format!("the leader must be an instance of '{}'", own.replicaset)));
            }
            ("manual", _, leader) => text_of(leader.as_ref()).as_ref() == Some(&own.name),
            // An instance that takes no part in the elections can never be the leader.
            ("election", ..) => !is_anonymous && election.as_deref() != Some("off"),
            _ => {
                return Err(self
                    .place_of("replication.failover")
                    .mistake("replication.failover must be off, manual or election"));
            }
        };
        let default = if failover == "election" && !is_anonymous { "candidate" } else { "off" };
        let path = "replication.election_mode";
        set(
            config,
            "election_mode",
            election.as_deref().unwrap_or(default),
            (path, self.place_of(path)),
        )?;
        set(config, "read_only", !is_writable, ("its role", &own.place))
    }

    fn has_sharding_role(&self, instance: &Instance, role: &str) -> Found<bool> {
        let roles = self.value(instance, "sharding.roles")?;
        let roles = roles.as_ref().map_or(&[][..], Node::items);
        match roles
            .iter()
            .find(|it| !matches!(it.text(), Some("router" | "storage" | "rebalancer")))
        {
            Some(other) => {
                Err(other.place.mistake("a role of sharding must be router, storage or rebalancer"))
            }
            None => Ok(roles.iter().any(|it| it.text() == Some(role))),
        }
    }

    fn configure_sharding(&self, config: &mut Config) -> Found<()> {
        let (own, place) = (self.own(), self.place_of("sharding.roles"));
        match (self.has_sharding_role(own, "storage")?, self.has_sharding_role(own, "router")?) {
            (false, false) => return Ok(()),
            (true, true) => return Err(place.mistake("a lycosa node is a storage or a router, and not both; give the router an instance of its own")),
            (_, is_router) => config.is_router = is_router,
        }
        let mut sets = Table::new();
        for instance in self.instances.values() {
            if self.has_sharding_role(instance, "storage")?
                && !self.is_on(instance, "replication.anon")?
            {
                self.add_storage(instance, &mut sets)?;
            }
        }
        // The file says who listens and who writes. Without a login there is no user to create.
        let has_login = self.advertised(own, true)?.is_some_and(|it| it.login.is_some());
        let modes = [
            ("identification_mode", "name_as_key"),
            ("box_cfg_mode", "manual"),
            ("schema_management_mode", if has_login { "auto" } else { "manual_access" }),
        ];
        modes
            .into_iter()
            .try_for_each(|(option, mode)| set(config, option, mode, ("sharding", place)))?;
        set(config, "sharding", sets, ("sharding", place))
    }

    fn add_storage(&self, instance: &Instance, sets: &mut Table) -> Found<()> {
        let given = |keys: &[(&str, &str)]| -> Found<Table> {
            let entry = |(name, path): &(&str, &str)| {
                Ok(self.text(instance, path)?.map(|text| ((*name).to_owned(), Value::from(text))))
            };
            keys.iter().map(entry).filter_map(Result::transpose).collect()
        };
        let mut member = given(&[("uuid", "database.instance_uuid"), ("zone", "sharding.zone")])?;
        member.insert("uri".into(), self.address(instance, true)?.to_toml());
        let mut new = given(&[
            ("uuid", "database.replicaset_uuid"),
            ("weight", "sharding.weight"),
            ("lock", "sharding.lock"),
        ])?;
        new.extend([("master".into(), "auto".into()), ("replicas".into(), Table::new().into())]);
        new.extend(
            self.has_sharding_role(instance, "rebalancer")?
                .then(|| ("rebalancer".into(), true.into())),
        );
        let set = sets.entry(&instance.replicaset).or_insert(new.into());
        set["replicas"]
            .as_table_mut()
            .expect("it was made so")
            .insert(instance.name.clone(), member.into());
        Ok(())
    }

    fn process(&self, mut warnings: Vec<String>) -> Found<Process> {
        let own = self.own();
        let user = self.text(own, "process.username")?;
        if user.is_some_and(|user| user != "root") && rustix::process::geteuid().is_root() {
            return Err(self
                .place_of("process.username")
                .mistake("lycosa does not change its user; start it as that user"));
        }
        if own.settings.0.contains_key("app.file") && own.settings.0.contains_key("app.module") {
            return Err(self
                .place_of("app.module")
                .mistake("give app.file or app.module, and not both"));
        }
        for path in ["console.socket", "fiber.slice.err"].into_iter().filter(|_| !self.has_code()) {
            let reason = "Lua is a sandbox without an app or a role; use 'lycosa console'";
            warnings.extend(own.settings.0.get(path).map(|node| self.warning(node, path, reason)));
        }
        let log_file = match self.value(own, "log.to")? {
            Some(node) if node.text() == Some("file") => {
                self.text(own, "log.file")?.map(PathBuf::from)
            }
            Some(node) if node.text() != Some("stderr") => {
                warnings.push(self.warning(
                    &node,
                    "log.to",
                    "the log goes to standard error or to a file",
                ));
                None
            }
            _ => None,
        };
        let pid_file = self.text(own, "process.pid_file")?.unwrap_or_default().into();
        let mut run_dir = PathBuf::from(self.text(own, "console.socket")?.unwrap_or_default());
        run_dir.pop();
        Ok(Process { work_dir: self.work_dir.clone(), run_dir, pid_file, log_file, warnings })
    }
}

//! The slow part of a start, which runs on another thread: reading or creating the data, and checking it
//! against the options. If it is cut short, it leaves a directory that is empty or can be recovered.

use std::path::PathBuf;

use tracing::{info, warn};

use super::Context;
use super::this_node::ThisNode;
use crate::config::{Address, Config, ConfigError, Secret};
use crate::durability::checkpoints::write_snapshot;
use crate::proto::msgpack;
use crate::proto::replication::Join;
use crate::proto::{self, InstanceUuid, ReplicaId, ReplicasetUuid, Vclock};
use crate::replication::join::Joined;
use crate::replication::links::Quorum;
use crate::storage::files::anonymous::{self, Mark};
use crate::storage::files::divergences::Divergences;
use crate::storage::files::recovery::{self, Loss, Recovered};
use crate::storage::files::releases::{self, Releases};
use crate::storage::files::role::{self, Role};
use crate::storage::files::{Directory, FileError, FileKind, manifest, rejoin};
use crate::storage::schema::system;
use crate::storage::{Database, Loader, Selection, Visibility};
use crate::txn::{self, Environment, Open, Standing};

#[derive(Debug, thiserror::Error)]
pub enum BootError {
    #[error(transparent)]
    File(#[from] FileError),
    #[error(
        "a read_only node cannot found a replica set, nor can a voter; start it writable once, or give it a member to join in 'replication'"
    )]
    ReadOnlyFounder,
    #[error("cannot join {address}: {source}")]
    Join { address: Box<Address>, source: proto::Error },
    #[error(
        "Replica set UUID mismatch: expected {expected}, got {found}; correct or remove the option replicaset_uuid"
    )]
    OtherReplicaset { expected: ReplicasetUuid, found: ReplicasetUuid },
    #[error(
        "this node is member {0} of its replica set, and cannot turn anonymous; remove replication_anon, or empty its data directory"
    )]
    Registered(ReplicaId),
    #[error(
        "the data directory holds {}, but replication_spaces asks for {}; set the option as it was, or empty the directory to fetch the data again",
        describe(.held),
        describe(.asked)
    )]
    OtherSelection { held: Mark, asked: Mark },
    #[error(
        "Instance name mismatch: expected {expected}, got {found}; correct or remove the option instance_name"
    )]
    OtherName { expected: String, found: String },
    #[error(
        "the data directory has passed to instance {0} while this node stood by; start it again"
    )]
    OtherOwner(InstanceUuid),
    #[error(transparent)]
    Config(#[from] ConfigError),
}

fn describe(Mark { spaces }: &Mark) -> String {
    if spaces.is_empty() { "every space".into() } else { format!("only {spaces:?}") }
}

/// This says where a node's data comes from.
pub enum Source {
    Files,
    Founding,
    Joined(Box<Joined>),
}

pub struct Loaded {
    pub database: Database,
    /// The node's links must meet this before it writes. A founder has none.
    quorum: Option<Quorum>,
    loss: Option<Loss>,
    pub is_anonymous: bool,
    pub divergences: Divergences,
    pub role: Option<Role>,
    pub releases: Releases,
    pub set_aside: Vec<PathBuf>,
}

/// What a node's ballot says from its start. `directory` is given if it has data.
pub fn initial_standing(directory: Option<&Directory>) -> Standing {
    let Some(directory) = directory else { return Standing::default() };
    let newest = |kind| directory.vclock_of(kind, directory.list(kind).ok()?.pop()?).ok();
    Standing {
        is_member: true,
        recovering_to: newest(FileKind::Xlog)
            .or_else(|| newest(FileKind::Snapshot))
            .unwrap_or_default(),
        oldest_xlog: directory.start_of_log().ok().flatten().unwrap_or_default(),
        ..Standing::default()
    }
}

pub fn load(
    env: &dyn Environment,
    source: Source,
    default_memory: usize,
) -> Result<Box<Loaded>, BootError> {
    let (has_files, config) = (matches!(source, Source::Files), env.config());
    let (mut database, quorum, loss, divergences) = match source {
        Source::Files => {
            let (Recovered { database, loss, .. }, quorum) = recover(env, &config, default_memory)?;
            (database, Some(quorum), loss, Divergences::load(env.directory()?)?)
        }
        Source::Founding => (found(env, &config), None, None, Divergences::default()),
        Source::Joined(it) => {
            (it.database, Some(it.quorum), None, Divergences::inherited(it.lineage.holes))
        }
    };
    check_identity(env, &database)?;
    let is_anonymous = check_anonymity(env, &mut database, has_files)?;
    let (role, releases, set_aside) = Default::default();
    let mut loaded = Box::new(Loaded {
        database,
        quorum,
        loss,
        is_anonymous,
        divergences,
        role,
        releases,
        set_aside,
    });
    let Ok(directory) = env.directory() else { return Ok(loaded) };
    if !has_files {
        loaded.divergences.store(directory)?;
        write_snapshot(env, &loaded.database.view())?;
        directory.forget_joiner()?;
    }
    // A role that an earlier node has left in an empty directory means nothing.
    loaded.role = role::load(directory)?.filter(|_| has_files);
    (loaded.releases, loaded.set_aside) =
        (releases::load(directory), rejoin::unacknowledged(directory)?);
    Ok(loaded)
}

fn recover(
    env: &dyn Environment,
    config: &Config,
    default_memory: usize,
) -> Result<(Recovered, Quorum), BootError> {
    let directory = env.directory()?;
    let options = recovery::Options {
        force: config.force_recovery,
        has_peers: !config.replication.is_empty(),
        versions: config.version_rules(default_memory),
    };
    let recover = if directory.is_locked() { recovery::recover } else { recovery::stand_by };
    let recovered = recover(directory, options, &env.resources().cancel)?;
    if recovered.instance != env.instance() {
        return Err(BootError::OtherOwner(recovered.instance));
    }
    // An anonymous replica has no rows of its own that a particular peer might hold.
    let quorum = match config.replication_anon {
        true => Quorum::AnyPeer,
        false if manifest::is_restored(directory) => Quorum::Restored,
        false => Quorum::Configured,
    };
    Ok((recovered, quorum))
}

fn found(env: &dyn Environment, config: &Config) -> Database {
    let (instance, replicaset) =
        (env.instance(), config.replicaset_uuid.unwrap_or_else(ReplicasetUuid::random));
    info!(%replicaset, "founding a new replica set");
    let password = config.admin_password.as_ref().map(Secret::expose);
    let is_declared = config.credentials.users.get("admin").is_some_and(|it| it.password.is_some());
    if password.is_none() && !is_declared && !config.listen.is_empty() {
        warn!(
            "LYCOSA_ADMIN_PASSWORD is not set, so admin can come in through the control socket only"
        );
    }
    let mut loader = Loader::bootstrap(replicaset, instance, password);
    // Tarantool looks for the name in a snapshot, before it reads any xlog.
    if let Some(name) = &config.replicaset_name {
        loader.add(system::SCHEMA, &msgpack::serialize(&("replicaset_name", name)));
    }
    let mut database =
        loader.finish(instance, Vclock::default()).expect("the bootstrap schema is valid");
    let own = database.own_id(Visibility::Latest).expect("a founder is a member");
    let named = database.register(
        &Join::by(instance, config.instance_name.clone()),
        &Ok(own),
        env.timestamp(),
    );
    named.expect("the name is valid, and nobody else has one");
    database.settle();
    database
}

fn check_identity(env: &dyn Environment, database: &Database) -> Result<(), BootError> {
    let (config, membership) = (env.config(), database.membership(Visibility::Committed));
    if let (Some(expected), Some(found)) = (config.replicaset_uuid, membership.replicaset)
        && expected != found
    {
        return Err(BootError::OtherReplicaset { expected, found });
    }
    if let (Some(expected), Some(found)) =
        (&config.instance_name, membership.name_of(env.instance()))
        && expected != found
    {
        return Err(BootError::OtherName { expected: expected.clone(), found: found.to_owned() });
    }
    Ok(config.check_set_name(membership.replicaset_name.as_deref())?)
}

/// Compares the options with what the directory is, and records that. Returns whether the node is an
/// anonymous replica, which it stays until it has an id.
fn check_anonymity(
    env: &dyn Environment,
    database: &mut Database,
    has_files: bool,
) -> Result<bool, BootError> {
    let (config, own) = (env.config(), database.own_id(Visibility::Committed));
    let asked = Mark { spaces: config.replication_spaces.iter().cloned().collect() };
    let found = if has_files { anonymous::load(env.directory()?)? } else { None };
    let held = found.clone().unwrap_or(Mark { spaces: Default::default() });
    if has_files && held != asked {
        return Err(BootError::OtherSelection { held, asked });
    }
    if let Some(id) = own.filter(|_| config.replication_anon) {
        return Err(BootError::Registered(id));
    }
    database.hold_only(Selection::of(&config.replication_spaces));
    for name in asked.spaces.iter().filter(|name| !database.has_space(name)) {
        warn!("replication_spaces names {name:?}, which does not exist yet");
    }
    let mark = (own.is_none() && (config.replication_anon || found.is_some())).then_some(asked);
    if let Some(directory) = env.directory().ok().filter(|_| !has_files || mark != found) {
        anonymous::store(directory, mark.as_ref())?;
    }
    Ok(mark.is_some())
}

impl Loaded {
    /// Gives the Store its data. Returns what the links must meet before the node writes, if anything.
    pub fn open(
        self,
        node: &ThisNode,
        awaits_followers: bool,
        default_memory: usize,
        cx: &mut Context,
    ) -> Option<Quorum> {
        let Self { database, quorum, loss, is_anonymous, .. } = self;
        let (uuid, vclock, time) = (node.uuid, database.logged_vclock(), cx.now() - node.started);
        match node.id() {
            Some(id) => info!(%id, %uuid, %vclock, "ready in {time:.2?}"),
            None if is_anonymous => {
                info!(%uuid, %vclock, "ready in {time:.2?}, as an anonymous replica")
            }
            None => warn!(%uuid, %vclock, "ready, but read-only: this node is not in _cluster"),
        }
        let waits = !node.config.replication.is_empty()
            && node.config.replication_connect_quorum != Some(0);
        let awaited = quorum.filter(|_| waits);
        match awaited {
            Some(_) => info!("an orphan, and read-only, until it has caught up with its peers"),
            None => note_caught_up(cx),
        }
        cx.tell_store(txn::Input::Open(Box::new(Open {
            database,
            is_orphan: awaited.is_some(),
            is_restored: awaited == Some(Quorum::Restored),
            is_anonymous,
            is_founder: quorum.is_none(),
            awaits_followers,
            loss,
            default_memory,
            seed: cx.env.resources().run.0 ^ uuid.0.as_u64_pair().1,
        })));
        awaited
    }
}

pub fn note_caught_up(cx: &mut Context) {
    cx.save("the next start will wait for more peers than it needs", manifest::note_caught_up);
}

//! Loading a node: by recovery if it has files, otherwise by founding or joining a replica set.

use std::time::Instant;

use futures_util::future::join_all;
use tracing::{info, warn};

use super::role::RecallRole;
use super::{Loading, Standing, StartReplication};
use crate::actors::applier::join::{JoinFailure, Joined, join};
use crate::actors::checkpointer::{StartCheckpoints, blocking, write_snapshot};
use crate::actors::wal_writer::OpenLog;
use crate::actors::{Core, now};
use crate::client::Remote;
use crate::config::{Address, Config, Secret};
use crate::proto::replication::Join;
use crate::proto::{self, Code, InstanceUuid, ReplicaId, ReplicasetUuid, Vclock};
use crate::replication::bootstrap::{Answer, Choice, choose};
use crate::replication::links::Quorum;
use crate::storage::files::anonymous::{self, Mark};
use crate::storage::files::divergences::Divergences;
use crate::storage::files::recovery::{self, Loss, Recovered};
use crate::storage::files::{FileError, FileKind, manifest};
use crate::storage::{Database, Loader, Selection, Visibility};
use crate::txn::{Input, Open};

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
        describe(.held), describe(.asked)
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
    Config(#[from] crate::config::ConfigError),

    #[error("an actor died while the node was loading")]
    Died(#[from] actix::MailboxError),
}

fn describe(Mark { spaces }: &Mark) -> String {
    if spaces.is_empty() { "every space".into() } else { format!("only {spaces:?}") }
}

struct Loaded {
    database: Database,
    /// What its links must meet before it writes. `None` for a founder.
    quorum: Option<Quorum>,
    loss: Option<Loss>,
    divergences: Divergences,
}

/// Returns once the node serves requests. It may be dropped at any point, and leaves a directory
/// that is either empty or recoverable.
pub async fn boot(core: &Core, has_files: bool, default_memory: usize) -> Result<(), BootError> {
    let started = Instant::now();
    let Loaded { mut database, quorum, loss, divergences } =
        if has_files { recover(core).await? } else { bootstrap(core).await? };
    let (config, membership) = (core.config(), database.membership(Visibility::Committed).clone());
    if let (Some(expected), Some(found)) = (config.replicaset_uuid, membership.replicaset)
        && expected != found
    {
        return Err(BootError::OtherReplicaset { expected, found });
    }
    if let (Some(expected), Some(found)) =
        (&config.instance_name, membership.name_of(core.instance))
        && expected != found
    {
        return Err(BootError::OtherName { expected: expected.clone(), found: found.to_owned() });
    }
    config.check_set_name(membership.replicaset_name.as_deref())?;
    let is_anonymous = check_anonymity(core, &mut database, has_files)?;
    if !has_files {
        let standing = Standing { is_member: true, ..core.standing.borrow().clone() };
        report(core, "writing the first snapshot", standing);
        if let Some(directory) = &core.directory {
            divergences.store(directory)?;
            write_snapshot(core, database.view()).await?;
            directory.forget_joiner()?;
        }
    }
    core.manager.send(RecallRole { has_files }).await??;
    let vclock = database.logged_vclock().clone();
    let wal_io = core.wal.send(OpenLog(vclock.clone(), database.stamps().clone())).await??;
    let peers = membership.others(core.instance);
    let former_followers =
        core.checkpointer.send(StartCheckpoints { peers, is_new: !has_files }).await?;

    match membership.id_of(core.instance) {
        Some(id) => {
            info!(%id, uuid = %core.instance, %vclock, "ready in {:.2?}", started.elapsed())
        }
        None if is_anonymous => {
            info!(uuid = %core.instance, %vclock, "ready in {:.2?}, as an anonymous replica", started.elapsed())
        }
        None => {
            warn!(uuid = %core.instance, %vclock, "ready, but read-only: this node is not in _cluster")
        }
    }
    let config = core.config();
    let (is_founder, awaits_followers) = (quorum.is_none(), !former_followers.is_empty());
    let quorum = quorum
        .filter(|_| !config.replication.is_empty() && config.replication_connect_quorum != Some(0));
    if quorum.is_some() {
        info!("an orphan, and read-only, until it has caught up with its peers");
    } else if let Some(directory) = &core.directory {
        manifest::note_caught_up(directory)?;
    }
    // With no await between them: the manager shares this thread, so it has its message before any
    // that the Store sends it, and the Store has its own before any applier starts.
    let started = core.manager.send(StartReplication {
        membership,
        quorum,
        former_followers,
        divergences,
        wal_io,
        is_anonymous,
    });
    let opened = core.store.send(Input::Open(Box::new(Open {
        database,
        is_orphan: quorum.is_some(),
        is_restored: quorum == Some(Quorum::Restored),
        is_anonymous,
        is_founder,
        awaits_followers,
        loss,
        default_memory,
        seed: fastrand::u64(..),
    })));
    Ok(started.await.and(opened.await)?)
}

/// Compares the options with what the directory is, and records that. Returns whether the node is an
/// anonymous replica, which it stays until it has an id.
fn check_anonymity(
    core: &Core,
    database: &mut Database,
    has_files: bool,
) -> Result<bool, BootError> {
    let (config, own) = (core.config(), database.own_id(Visibility::Committed));
    let asked = Mark { spaces: config.replication_spaces.iter().cloned().collect() };
    let found =
        core.directory.as_deref().filter(|_| has_files).map(anonymous::load).transpose()?.flatten();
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
    if let Some(directory) = core.directory.as_ref().filter(|_| !has_files || mark != found) {
        anonymous::store(directory, mark.as_ref())?;
    }
    Ok(mark.is_some())
}

fn report(core: &Core, activity: &str, standing: Standing) {
    core.manager.do_send(Loading { activity: activity.to_owned(), standing });
}

async fn recover(core: &Core) -> Result<Loaded, BootError> {
    let directory = core.directory()?;
    let newest = |kind| directory.vclock_of(kind, directory.list(kind).ok()?.pop()?).ok();
    let recovering_to =
        newest(FileKind::Xlog).or_else(|| newest(FileKind::Snapshot)).unwrap_or_default();
    let oldest_xlog = directory.start_of_log()?.unwrap_or_default();
    let activity = if directory.is_locked() {
        "recovering from its files"
    } else {
        "standing by, until the directory's owner dies"
    };
    report(
        core,
        activity,
        Standing { is_member: true, recovering_to, oldest_xlog, ..Standing::default() },
    );
    let config = core.config();
    let options = recovery::Options {
        force: config.force_recovery,
        has_peers: !config.replication.is_empty(),
    };
    let load = if directory.is_locked() { recovery::recover } else { recovery::stand_by };
    let Recovered { instance, database, loss } =
        blocking(core, move |core| load(core.directory()?, options, &core.cancel)).await?;
    if instance != core.instance {
        return Err(BootError::OtherOwner(instance));
    }
    // An anonymous replica has no rows of its own that a particular peer might hold.
    let quorum = Some(match config.replication_anon {
        true => Quorum::AnyPeer,
        false if manifest::is_restored(directory) => Quorum::Restored,
        false => Quorum::Configured,
    });
    Ok(Loaded { database, quorum, loss, divergences: Divergences::load(directory)? })
}

async fn bootstrap(core: &Core) -> Result<Loaded, BootError> {
    report(core, "asking its peers", Standing::default());
    core.directory.iter().try_for_each(|directory| directory.remember_joiner(core.instance))?;
    let (started, mut previous, mut last_reason) = (Instant::now(), None, String::new());
    loop {
        // Read anew each time: an operator may correct the list while the node waits.
        let config = core.config();
        let answers =
            join_all(config.replication.iter().map(|address| ask(address, &config))).await;
        let choice = choose(
            core.instance,
            &config,
            &answers,
            started.elapsed() >= config.replication_connect_timeout,
        );
        // The peers were not all asked at one instant, so a choice counts once it has been made twice.
        if previous.replace(choice.clone()).is_none_or(|previous| previous != choice)
            && !matches!(choice, Choice::Wait(_) | Choice::Defer(_))
        {
            continue;
        }
        let bootstrap_leader = match choice {
            Choice::Join(position) | Choice::Defer(position) => {
                answers[position].as_ref().ok().map(|(uuid, _)| *uuid)
            }
            Choice::Found | Choice::Wait(_) | Choice::Refuse => None,
        };
        let report = |activity: &str| {
            report(core, activity, Standing { bootstrap_leader, ..Standing::default() })
        };
        let reason = match choice {
            Choice::Found => {
                return Ok(Loaded {
                    database: found(core, &config),
                    quorum: None,
                    loss: None,
                    divergences: Divergences::default(),
                });
            }
            Choice::Refuse => return Err(BootError::ReadOnlyFounder),
            Choice::Wait(reason) => reason,
            Choice::Defer(position) => {
                format!("waiting for {} to found the replica set", config.replication[position])
            }
            Choice::Join(position) => {
                let address = &config.replication[position];
                report(&format!("joining {address}"));
                match join(core, address, config.replication_anon).await {
                    Ok(Joined { database, quorum, lineage }) => {
                        let divergences = Divergences::inherited(lineage.holes);
                        return Ok(Loaded {
                            database,
                            quorum: Some(quorum),
                            loss: None,
                            divergences,
                        });
                    }
                    Err(JoinFailure::Data(source)) => {
                        return Err(BootError::Join { address: address.clone().into(), source });
                    }
                    Err(JoinFailure::Link(error)) => {
                        format!("cannot join {address} yet: {error}{}", join_remedy(&error))
                    }
                }
            }
        };
        if reason != last_reason {
            warn!("{reason}");
        }
        report(&reason);
        last_reason = reason;
        tokio::time::sleep(config.replication_timeout).await;
    }
}

fn join_remedy(error: &proto::Error) -> &'static str {
    match error.code {
        Code::READONLY => "; no reachable member can register a new one until it is writable",
        Code::INSTANCE_NAME_DUPLICATE => {
            "; that member is alive, so stop it to replace it, or choose another instance_name"
        }
        code if code.refuses_user() => {
            "; the address needs the user and password of someone with the role 'replication'"
        }
        _ => "",
    }
}

async fn ask(address: &Address, config: &Config) -> Answer {
    let mut client = Remote::greeted(address, config.disconnect_timeout()).await?;
    Ok((client.greeting.instance, client.ballot().await?))
}

fn found(core: &Core, config: &Config) -> Database {
    let replicaset = config.replicaset_uuid.unwrap_or_else(ReplicasetUuid::random);
    info!(%replicaset, "founding a new replica set");
    let password = config.admin_password.as_ref().map(Secret::expose);
    if password.is_none() && !config.listen.is_empty() {
        warn!(
            "LYCOSA_ADMIN_PASSWORD is not set, so admin can come in through the control socket only"
        );
    }
    let loader = Loader::bootstrap(replicaset, core.instance, password);
    let mut database =
        loader.finish(core.instance, Vclock::default()).expect("the bootstrap schema is valid");
    let own = database.own_id(Visibility::Latest).expect("a founder is a member");
    let named =
        database.register(&Join::by(core.instance, config.instance_name.clone()), &Ok(own), now());
    named.expect("the name is valid, and nobody else has one");
    database.settle();
    database
}

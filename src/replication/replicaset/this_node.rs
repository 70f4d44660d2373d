//! What the node knows of itself and of its replica set, and what it publishes of that.

use std::mem;
use std::sync::Arc;
use std::time::Instant;

use tracing::info;

use super::load::Loaded;
use super::{Context, Effect};
use crate::config::{Config, Identity};
use crate::proto::replication::Attach;
use crate::proto::status::Retained;
use crate::proto::{Error, ForkPoint, InstanceUuid, ReplicaId, Vclock, Version};
use crate::replication::links::LinkState;
use crate::replication::registration::Registration;
use crate::storage::Visibility;
use crate::storage::files::divergences::{Cause, Divergence, Divergences};
use crate::storage::files::releases::{self, Releases};
use crate::storage::schema::Membership;
use crate::txn::{Claim, Environment, Standing};

/// What the host is shown.
#[derive(Debug, Default, Clone, PartialEq, Eq)]
pub struct Report {
    /// This is what the node last did or waited for while it was loading.
    pub activity: String,
    pub links: Vec<LinkReport>,
    /// A rejoin is to come, or is under way.
    pub will_rejoin: bool,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct LinkReport {
    /// The address has no password in it.
    pub address: String,
    pub peer: Option<InstanceUuid>,
    pub state: LinkState,
}

pub struct ThisNode {
    pub uuid: InstanceUuid,
    /// The node is bound to these addresses.
    pub listen: Vec<String>,
    pub started: Instant,
    pub config: Arc<Config>,
    pub membership: Membership,
    pub registration: Registration,
    /// The node was a member at this position. A peer that has come as far must know it.
    pub registered_by: Vclock,
    pub divergences: Divergences,
    /// These are the releases of the Tarantool peers, so that clients write nothing that stops them.
    releases: Releases,
    pub retained: Retained,
    pub standing: Standing,
    pub report: Report,
}

impl ThisNode {
    pub fn new(env: &dyn Environment, listen: Vec<String>) -> Self {
        let standing = env.standing().clone();
        Self {
            uuid: env.instance(),
            listen,
            started: env.now(),
            config: env.config(),
            membership: Membership::default(),
            registration: Registration::Member,
            registered_by: Vclock::default(),
            divergences: Divergences::default(),
            releases: Releases::new(),
            retained: Retained {
                vclock: Some(Vclock::default()),
                held_size: Some(0),
                ..Retained::default()
            },
            standing,
            report: Report::default(),
        }
    }

    /// Takes what was found when the node loaded.
    pub fn adopt(&mut self, loaded: &mut Loaded, cx: &mut Context) {
        self.membership = loaded.database.membership(Visibility::Committed).clone();
        self.registered_by = loaded.database.logged_vclock().clone();
        self.divergences = mem::take(&mut loaded.divergences);
        self.releases = mem::take(&mut loaded.releases);
        if loaded.is_anonymous {
            self.registration = Registration::Anonymous;
        }
        let oldest_peer = self.releases.values().min().copied();
        self.publish(cx, |it| {
            (it.recovering_to, it.oldest_peer) = (Vclock::default(), oldest_peer)
        });
    }

    pub fn id(&self) -> Option<ReplicaId> {
        self.membership.id_of(self.uuid)
    }

    pub fn is_member(&self, peer: InstanceUuid) -> bool {
        self.membership.id_of(peer).is_some()
    }

    pub fn is_anonymous(&self) -> bool {
        self.registration != Registration::Member
    }

    pub fn identity(&self) -> Identity {
        Identity {
            instance: self.uuid,
            name: self.membership.name_of(self.uuid).map(str::to_owned),
            replicaset: self.membership.replicaset,
            replicaset_name: self.membership.replicaset_name.clone(),
        }
    }

    pub fn set_config(&mut self, config: Config, cx: &mut Context) {
        self.config = config.into();
        cx.emit(Effect::PublishConfig(self.config.clone()));
    }

    pub fn note_listening(
        &mut self,
        addresses: Vec<crate::config::Address>,
        bound: Vec<String>,
        cx: &mut Context,
    ) {
        let mut config = Config::clone(&self.config);
        (config.listen, self.listen) = (addresses, bound);
        self.set_config(config, cx);
    }

    pub fn publish(&mut self, cx: &mut Context, change: impl FnOnce(&mut Standing)) {
        let before = self.standing.clone();
        change(&mut self.standing);
        if self.standing != before {
            cx.emit(Effect::PublishStanding(self.standing.clone().into()));
        }
    }

    pub fn report(&mut self, cx: &mut Context, change: impl FnOnce(&mut Report)) {
        let before = self.report.clone();
        change(&mut self.report);
        if self.report != before {
            cx.emit(Effect::PublishReport(self.report.clone()));
        }
    }

    pub fn note_retained(&mut self, retained: Retained, cx: &mut Context) {
        self.publish(cx, |standing| {
            standing.oldest_xlog = retained.vclock.clone().unwrap_or_default()
        });
        self.retained = retained;
    }

    pub fn change_membership(&mut self, new: Membership, cx: &mut Context) {
        let old = &self.membership;
        for (id, member) in old.members.iter().filter(|(_, it)| new.id_of(it.uuid).is_none()) {
            info!(%id, uuid = %member.uuid, "a member was removed");
            cx.claim(Claim::Retract(member.uuid));
        }
        for (id, member) in new.members.iter().filter(|(_, it)| old.id_of(it.uuid).is_none()) {
            info!(%id, uuid = %member.uuid, "a member was registered");
        }
        if self.id() != new.id_of(self.uuid) {
            self.registered_by = cx.env.position().vclock;
        }
        self.change_divergences(cx, |known| known.forget(|peer| new.id_of(peer).is_none()));
        self.membership = new;
    }

    pub fn change_divergences(&mut self, cx: &mut Context, change: impl FnOnce(&mut Divergences)) {
        let before = self.divergences.clone();
        change(&mut self.divergences);
        if self.divergences != before {
            let known = self.divergences.clone();
            cx.save("a restart will forget what is known of divergence", move |it| known.store(it));
        }
    }

    /// Records the fork that `error` names, if later rows could hide it. Returns whether that is news.
    pub fn remember_fork(&mut self, peer: InstanceUuid, error: &Error, cx: &mut Context) -> bool {
        let held = cx.env.position().vclock;
        let has_sequel =
            |fork: &ForkPoint| Some(fork.origin) == self.id() || fork.lsn < held.get(fork.origin);
        let is_news = self.is_member(peer) && self.divergences.from(peer, &held, false).is_none();
        let Some(fork) = ForkPoint::named_by(error).filter(|fork| is_news && has_sequel(fork))
        else {
            return false;
        };
        self.change_divergences(cx, |known| {
            known.add(Divergence { peer, cause: Cause::Reused, fork })
        });
        true
    }

    pub fn note_release_of(&mut self, request: &Attach, cx: &mut Context) {
        let release = match request {
            Attach::Subscribe(subscribe) => subscribe.extras.is_none().then_some(subscribe.version),
            Attach::Join(join) | Attach::Fetch(join) | Attach::Register(join, _) => {
                (!join.is_lycosa).then_some(join.version)
            }
        };
        // A JOIN of 2.6 names no release, but its SUBSCRIBE does.
        if release != Some(Version::default()) {
            self.note_release(request.instance(), release, cx);
        }
    }

    /// `release` is `None` for lycosa.
    pub fn note_release(&mut self, peer: InstanceUuid, release: Option<Version>, cx: &mut Context) {
        let before = match release {
            Some(release) => self.releases.insert(peer, release),
            None => self.releases.remove(&peer),
        };
        if before != release {
            self.store_releases(cx);
        }
    }

    /// A peer counts for as long as it is a member or a follower.
    pub fn forget_releases(
        &mut self,
        is_follower: impl Fn(&InstanceUuid) -> bool,
        cx: &mut Context,
    ) {
        let before = self.releases.len();
        self.releases.retain(|peer, _| self.membership.id_of(*peer).is_some() || is_follower(peer));
        if self.releases.len() < before {
            self.store_releases(cx);
        }
    }

    fn store_releases(&mut self, cx: &mut Context) {
        let known = self.releases.clone();
        self.publish(cx, |standing| standing.oldest_peer = known.values().min().copied());
        cx.save(
            "after a restart, a write may stop an older Tarantool that is down",
            move |directory| releases::store(directory, &known),
        );
    }
}

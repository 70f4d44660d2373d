//! Remembering which Tarantool releases follow this node, so that clients write nothing that stops them.

use tracing::error;

use super::ReplicasetManager;
use crate::proto::replication::Attach;
use crate::proto::{InstanceUuid, Version};
use crate::storage::files::releases;

impl ReplicasetManager {
    pub(super) fn recall_releases(&mut self) {
        self.releases = self.core.directory.as_deref().map(releases::load).unwrap_or_default();
        self.publish_oldest_release();
    }

    pub(super) fn note_release_of(&mut self, request: &Attach) {
        let release = match request {
            Attach::Subscribe(subscribe) => subscribe.extras.is_none().then_some(subscribe.version),
            Attach::Join(join) | Attach::Fetch(join) | Attach::Register(join, _) => {
                (!join.is_lycosa).then_some(join.version)
            }
        };
        // A JOIN of 2.6 names no release. Its SUBSCRIBE does.
        if release != Some(Version::default()) {
            self.note_release(request.instance(), release);
        }
    }

    /// `release` is `None` for lycosa.
    pub(super) fn note_release(&mut self, peer: InstanceUuid, release: Option<Version>) {
        let before = match release {
            Some(release) => self.releases.insert(peer, release),
            None => self.releases.remove(&peer),
        };
        if before != release {
            self.store_releases();
        }
    }

    /// A peer counts for as long as it is a member or is being served.
    pub(super) fn forget_departed_releases(&mut self) {
        let before = self.releases.len();
        self.releases.retain(|peer, _| {
            self.membership.id_of(*peer).is_some() || self.followers.contains_key(peer)
        });
        if self.releases.len() < before {
            self.store_releases();
        }
    }

    fn store_releases(&mut self) {
        self.publish_oldest_release();
        let stored = self.core.directory.as_ref().map(|it| releases::store(it, &self.releases));
        if let Some(Err(failure)) = stored {
            error!("after a restart, a write may stop an older Tarantool that is down: {failure}");
        }
    }

    fn publish_oldest_release(&self) {
        let oldest = self.releases.values().min().copied();
        self.standing.send_modify(|standing| standing.oldest_peer = oldest);
    }
}

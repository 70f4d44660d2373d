//! Whether a node has its replica set's newest rows, and so whether a copy of it does.

use std::time::SystemTime;

use crate::proto::Vclock;
use crate::proto::replication::Ballot;
use crate::proto::status::{LinkStatus, NodeState};
use crate::replication::overview::Answer;
use crate::storage::files::tools::extent::Survey;

/// A node that the copied one follows.
pub struct Peer {
    pub address: String,
    /// An error says why the node could not be asked.
    pub ballot: Result<Ballot, String>,
    pub is_link_working: bool,
}

/// What a node and its peers have answered, just before it is copied.
pub struct Freshness {
    /// This was the time before the first question.
    pub time: SystemTime,
    pub ballot: Ballot,
    /// An error says why its `box.info` could not be had.
    pub answer: Result<Answer, String>,
    pub peers: Vec<Peer>,
}

impl Freshness {
    fn ballots(&self) -> impl Iterator<Item = &Ballot> {
        self.peers.iter().filter_map(|peer| peer.ballot.as_ref().ok())
    }

    /// The rows that working links should bring at any moment.
    pub fn expected(&self) -> Vclock {
        let mut expected = Vclock::default();
        for peer in self.peers.iter().filter(|peer| peer.is_link_working) {
            if let Ok(ballot) = &peer.ballot {
                expected.merge(&ballot.vclock);
            }
        }
        expected
    }

    pub fn survey(&self) -> Survey {
        let mut newest = self.ballot.vclock.clone();
        for ballot in self.ballots() {
            newest.merge(&ballot.vclock);
        }
        let writers = self.ballots().filter(|ballot| ballot.is_writable()).count();
        Survey {
            time: self.time,
            newest,
            is_complete: self.blind_spot().is_none()
                && self.ballots().count() == self.peers.len()
                && self.answer.iter().all(|answer| ailment(answer).is_none()),
            is_in_order: !self.ballot.is_writable() && writers <= 1,
        }
    }

    /// Each reason why a copy at `position` may lack rows, with its remedy.
    pub fn warnings(&self, position: &Vclock) -> Vec<String> {
        let mut warnings = Vec::new();
        if let Ok(answer) = &self.answer {
            warnings.extend(ailment(answer));
            warnings.extend(broken_links(answer));
        }
        warnings.extend(self.blind_spot());
        for Peer { address, ballot, is_link_working } in &self.peers {
            match ballot.as_ref().map(|ballot| rows_beyond(position, &ballot.vclock)) {
                Ok(0) => {}
                Ok(count) => warnings.push(format!(
                    "the node is behind: the backup lacks {count} rows that {address} had before it began; back that node up, or try again once this one has caught up"
                )),
                Err(cause) if *is_link_working => warnings.push(format!(
                    "it is not known whether the node is behind {address}, which cannot be asked from here: {cause}; check with `lycosa status`, or back up the master"
                )),
                Err(_) => {}
            }
        }
        warnings
    }

    /// Why there may be a writer that has not been asked.
    fn blind_spot(&self) -> Option<String> {
        let answer = match &self.answer {
            Ok(answer) => answer,
            Err(_) if self.ballot.is_writable() && self.ballot.members.len() == 1 => return None,
            Err(cause) => {
                return Some(format!(
                    "it is not known whether the node is up to date: {cause}; let this user call box.info, by `lycosa grant`"
                ));
            }
        };

        let other_count = answer.members().filter(|member| member.uuid != answer.info.uuid).count();
        if self.peers.is_empty() {
            // A replica need not be read-only, but then it has another's rows, and no followers.
            let is_replica = !self.ballot.is_writable()
                || answer
                    .info
                    .vclock
                    .replicated()
                    .components()
                    .any(|(origin, _)| answer.info.id != Some(origin))
                    && answer.follower_count() == 0;
            return (is_replica && other_count > 0).then(|| {
                "the node follows nobody, so other members may have later rows; back up the master, or run `lycosa set NODE replication=ADDRESS`".into()
            });
        }
        let is_read_only = |peer: &Peer| peer.ballot.as_ref().is_ok_and(|own| !own.is_writable());
        let has_no_writer = !self.ballot.is_writable() && self.peers.iter().all(is_read_only);
        (has_no_writer && other_count > self.peers.len()).then(|| {
            "the node follows only read-only nodes, and it is not known whether those are up to date; check with `lycosa status`, or back up the master".into()
        })
    }
}

/// The state in which the node itself knows that its data may be old or wrong.
fn ailment(answer: &Answer) -> Option<String> {
    let info = &answer.info;
    let state = match &info.status {
        NodeState::Running if !answer.is_ailing() => return None,
        NodeState::Running => format!("is read-only ({})", info.ro_reason.as_ref()?),
        status => format!("has the status {status}"),
    };
    let details =
        info.ro_details.as_ref().map(|details| format!(": {details}")).unwrap_or_default();
    Some(format!("the node {state}, so it may lack rows{details}; back up another member"))
}

fn broken_links(answer: &Answer) -> impl Iterator<Item = String> {
    let upstreams = answer.upstreams().filter(|(_, link)| !link.works()).map(|(_, link)| {
        let (peer, status) = (link.address(), &link.status);
let cause = link.message.as_ref().map(|message| format!(" ({message})")).unwrap_or_default();
        format!(
            "the node does not follow {peer}, its link is {status}{cause}; mend the link as `lycosa status` says, or back up the master"
        )
    });
    let diverged = answer.members().filter(|member| {
        member.downstream.as_ref().is_some_and(|link| link.status == LinkStatus::Diverged)
    });
    upstreams.chain(diverged.map(|member| member.id).map(|id| {
        format!("the node and member {id} have diverged; see by `lycosa diff` which is to be kept")
    }))
}

fn rows_beyond(position: &Vclock, newer: &Vclock) -> u64 {
    newer.signature() - newer.common(position).signature()
}

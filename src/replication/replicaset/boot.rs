//! Starting a node: by recovery if it has files, and otherwise by founding or joining a replica set.

use std::collections::BTreeSet;
use std::task::{Poll, ready};
use std::time::Instant;

use tracing::warn;

use super::load::{BootError, Loaded, Source, load};
use super::this_node::ThisNode;
use super::{Context, Effect};
use crate::config::Config;
use crate::durability::{checkpoints, log};
use crate::machine::{BallotRequest, Pending, Wire};
use crate::proto::{Code, Error, InstanceUuid};
use crate::replication::bootstrap::{Answer, Choice, choose};
use crate::replication::join::{Fetch, JoinFailure};
use crate::storage::Visibility;
use crate::storage::files::FileError;

pub struct Booted {
    pub loaded: Box<Loaded>,
    pub wal_io: &'static str,
    /// These members followed this node before it started.
    pub former_followers: BTreeSet<InstanceUuid>,
    pub default_memory: usize,
}

pub struct Boot {
    has_files: bool,
    default_memory: usize,
    stage: Stage,
    /// The peers are not all asked at one instant, so a choice counts once it has been made twice.
    last_choice: Option<Choice>,
    last_warning: String,
    loaded: Option<Box<Loaded>>,
}

enum Stage {
    Start,
    RecordingUuid(Pending<Result<(), FileError>>),
    Pausing(Instant),
    /// There is one request for each address in these options, and later its answer.
    Asking(std::sync::Arc<Config>, Vec<(BallotRequest, Option<Answer>)>),
    Joining(Box<Fetch>),
    Loading(Pending<Result<Box<Loaded>, BootError>>),
    OpeningLog(Pending<Result<&'static str, FileError>>),
    StartingCheckpoints(&'static str, Pending<Vec<InstanceUuid>>),
}

fn show(activity: &str, node: &mut ThisNode, cx: &mut Context) {
    node.report(cx, |report| activity.clone_into(&mut report.activity));
}

impl Boot {
    pub fn new(has_files: bool, default_memory: usize) -> Self {
        let (last_choice, last_warning, loaded) = Default::default();
        Self { has_files, default_memory, stage: Stage::Start, last_choice, last_warning, loaded }
    }

    pub fn poll(
        &mut self,
        node: &mut ThisNode,
        cx: &mut Context,
    ) -> Poll<Result<Booted, BootError>> {
        loop {
            self.stage = match &mut self.stage {
                Stage::Start if self.has_files => self.start_loading(Source::Files, node, cx),
                Stage::Start => {
                    show("asking its peers", node, cx);
                    Stage::RecordingUuid(cx.run(|env| {
                        env.directory()
                            .map_or(Ok(()), |directory| directory.remember_joiner(env.instance()))
                    }))
                }
                Stage::RecordingUuid(recorded) => {
                    ready!(recorded.poll())?;
                    Stage::Pausing(cx.now())
                }
                Stage::Pausing(end) if !cx.timer.has_come(*end) => return Poll::Pending,
                // The options are read anew each time, since an operator may correct the list while the node waits.
                Stage::Pausing(_) => {
                    let requests =
                        node.config.replication.iter().map(|_| (BallotRequest::at(cx.now()), None));
                    Stage::Asking(node.config.clone(), requests.collect())
                }
                Stage::Asking(config, requests) => {
                    let (config, answers) =
                        (config.clone(), ready!(poll_answers(config, requests, cx)));
                    self.decide(&config, &answers, node, cx)?
                }
                Stage::Joining(fetch) => match ready!(fetch.poll(cx)) {
                    Ok(joined) => self.start_loading(Source::Joined(joined.into()), node, cx),
                    Err(JoinFailure::Data(source)) => {
                        return Poll::Ready(Err(BootError::Join {
                            address: fetch.address.clone().into(),
                            source,
                        }));
                    }
                    Err(JoinFailure::Link(error)) => {
                        let reason = format!(
                            "cannot join {} yet: {error}{} ({})",
                            fetch.address,
                            remedy(&error),
                            error.code
                        );
                        self.pause(reason, node, cx)
                    }
                },
                Stage::Loading(loaded) => {
                    let database = &self.loaded.insert(ready!(loaded.poll())?).database;
                    let start = (database.logged_vclock().clone(), database.stamps().clone());
                    Stage::OpeningLog(
                        cx.ask(|token| Effect::Log(log::Input::Open(start.into(), token))),
                    )
                }
                Stage::OpeningLog(opened) => {
                    let (wal_io, is_new) = (ready!(opened.poll())?, !self.has_files);
                    let loaded = self.loaded.as_ref().expect("the data has loaded");
                    let peers = loaded.database.membership(Visibility::Committed).others(node.uuid);
                    let start = |token| {
                        Effect::Checkpointer(checkpoints::Input::Start { peers, is_new, token })
                    };
                    Stage::StartingCheckpoints(wal_io, cx.ask(start))
                }
                Stage::StartingCheckpoints(wal_io, followers) => {
                    return Poll::Ready(Ok(Booted {
                        former_followers: ready!(followers.poll()).into_iter().collect(),
                        loaded: self.loaded.take().expect("the data has loaded"),
                        wal_io,
                        default_memory: self.default_memory,
                    }));
                }
            }
        }
    }

    fn start_loading(&self, source: Source, node: &mut ThisNode, cx: &mut Context) -> Stage {
        let activity = match source {
            Source::Files if cx.env.directory().is_ok_and(|it| it.is_locked()) => {
                "recovering from its files"
            }
            Source::Files => "standing by, until the directory's owner dies",
            Source::Founding | Source::Joined(_) => "writing the first snapshot",
        };
        show(activity, node, cx);
        let default_memory = self.default_memory;
        node.publish(cx, |standing| standing.is_member = true);
        Stage::Loading(cx.work(move |env| load(env, source, default_memory)))
    }

    fn decide(
        &mut self,
        config: &Config,
        answers: &[Answer],
        node: &mut ThisNode,
        cx: &mut Context,
    ) -> Result<Stage, BootError> {
        let is_past_timeout = cx.now() - node.started >= config.replication_connect_timeout;
        let choice = choose(node.uuid, config, answers, is_past_timeout);
        let is_repeated = self.last_choice.replace(choice.clone()).as_ref() == Some(&choice);
        if !is_repeated && !matches!(choice, Choice::Wait(_) | Choice::Defer(_)) {
            return Ok(Stage::Pausing(cx.now()));
        }
        let leader = match choice {
            Choice::Join(at) | Choice::Defer(at) => {
                answers[at].as_ref().ok().map(|(uuid, _)| *uuid)
            }
            Choice::Wait(_) => None,
            Choice::Found | Choice::Refuse => node.standing.bootstrap_leader,
        };
        node.publish(cx, |standing| standing.bootstrap_leader = leader);
        Ok(match choice {
            Choice::Found => self.start_loading(Source::Founding, node, cx),
            Choice::Refuse => return Err(BootError::ReadOnlyFounder),
            Choice::Wait(reason) => self.pause(reason, node, cx),
            Choice::Defer(at) => self.pause(
                format!("waiting for {} to found the replica set", config.replication[at]),
                node,
                cx,
            ),
            Choice::Join(at) => {
                let address = &config.replication[at];
                show(&format!("joining {address}"), node, cx);
                Stage::Joining(
                    Fetch::new(address, node.uuid, config, config.replication_anon).into(),
                )
            }
        })
    }

    fn pause(&mut self, reason: String, node: &mut ThisNode, cx: &mut Context) -> Stage {
        show(&reason, node, cx);
        if reason != self.last_warning {
            warn!("{reason}");
            self.last_warning = reason;
        }
        Stage::Pausing(cx.now() + node.config.replication_timeout)
    }

    pub fn wires(&mut self, visit: &mut dyn FnMut(&mut Wire)) {
        match &mut self.stage {
            Stage::Asking(_, requests) => {
                for (request, _) in requests {
                    request.wires(visit);
                }
            }
            Stage::Joining(fetch) => visit(&mut fetch.dialog.wire),
            _ => {}
        }
    }
}

fn poll_answers(
    config: &Config,
    requests: &mut [(BallotRequest, Option<Answer>)],
    cx: &mut Context,
) -> Poll<Vec<Answer>> {
    for ((request, answer), address) in requests.iter_mut().zip(&config.replication) {
        if answer.is_none()
            && let Poll::Ready(found) =
                request.poll(address, config.disconnect_timeout(), &mut cx.timer)
        {
            *answer = Some(found.map(|(greeting, ballot)| (greeting.instance, ballot)));
        }
    }
    let answers: Option<_> = requests.iter().map(|(_, answer)| answer.clone()).collect();
    answers.map_or(Poll::Pending, Poll::Ready)
}

fn remedy(error: &Error) -> &'static str {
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

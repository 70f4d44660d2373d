//! Serving one batch of a client's requests.
//!
//! A reply is sent at once if it shows committed data only. Otherwise it is *held* until that data
//! commits: the reply to a write, even a refused one, and to a read that follows a pending write of
//! the same connection, which must see that write.

use actix::Addr;

use super::commits::Waiter;
use super::{Data, Execute};
use crate::actors::checkpointer::Checkpoint;
use crate::actors::manager::{Describe, Reconfigure, Vote};
use crate::actors::session::{Answered, Caller, Executed, Responder, Session};
use crate::actors::{Core, now};
use crate::proto::replication::Attach;
use crate::proto::reply::Reply;
use crate::proto::{
    Code, Command, Dml, Error, ReplicaId, Request, Result, Select, SyncId, Timestamp, UserId,
};
use crate::storage::schema::Privileges;
use crate::storage::{Database, Quota, Visibility, Writer};

/// A batch is cut short once its replies reach this size, and the rest goes back to the session. So
/// a client that asks for much delays the others by little, and one that does not read costs little.
const MAX_REPLIES_PER_TURN: usize = 1 << 20;

/// Replies that wait for a commit.
pub struct Held {
    session: Addr<Session>,
    replies: Vec<u8>,
    requests: Vec<(SyncId, Option<Box<HeldRead>>)>,
}

/// A read is kept, so that a failed write costs it nothing but a second run.
type HeldRead = (UserId, Select);

impl Held {
    pub fn release(self) {
        let held_size = self.replies.len();
        self.session.do_send(Answered {
            replies: self.replies,
            count: self.requests.len(),
            held_size,
        });
    }

    pub fn fail(self, error: &Error, database: &mut Database) {
        let mut replies = Vec::new();
        for (sync, read) in &self.requests {
            let reply = Reply {
                sync: *sync,
                schema_version: database.schema_version(Visibility::Committed),
            };
            match read.as_deref() {
                Some((user, select)) => reply.data(&mut replies, |out| {
                    database.select(*user, select, Visibility::Committed, out)
                }),
                None => reply.error(error, &mut replies),
            }
        }
        self.session.do_send(Answered {
            replies,
            count: self.requests.len(),
            held_size: self.replies.len(),
        });
    }
}

struct Turn<'a> {
    core: &'a Core,
    /// Or why requests that need it are refused.
    data: Result<&'a mut Data>,
    caller: Caller,
    replies: Vec<u8>,
    /// How many requests are answered by `replies`, or need no answer from here.
    answered: usize,
    held: Held,
    attach: Option<(SyncId, Box<Attach>)>,
    /// The same for every write of a turn; found at the first.
    rules: Option<WriteRules>,
}

struct WriteRules {
    origin: Result<ReplicaId>,
    quota: Quota,
    now: Timestamp,
}

pub(super) fn serve(
    core: &Core,
    data: Result<&mut Data>,
    Execute { session, caller, mut requests }: Execute,
) {
    let held = Held { session, replies: Vec::new(), requests: Vec::new() };
    let mut turn = Turn {
        core,
        data,
        caller,
        replies: Vec::new(),
        answered: 0,
        held,
        attach: None,
        rules: None,
    };
    while turn.replies.len() + turn.held.replies.len() < MAX_REPLIES_PER_TURN
        && let Some(request) = requests.pop_front()
    {
        turn.serve(request);
    }
    let Turn { data, mut caller, replies, answered, held, attach, .. } = turn;
    let data = data.ok().filter(|_| !held.requests.is_empty());
    if let Some(data) = &data {
        caller.last_held = data.commits.next_batch();
    }
    held.session.do_send(Executed {
        caller,
        replies,
        answered,
        held_size: held.replies.len(),
        rest: requests,
        attach,
    });
    if let Some(data) = data {
        data.submit(Waiter::Session(held));
    }
}

impl Turn<'_> {
    fn serve(&mut self, Request { sync, schema_version: expected, command }: Request) {
        let schema_version = self
            .data
            .as_ref()
            .map_or(0, |data| data.database.schema_version(Visibility::Committed));
        let reply = Reply { sync, schema_version };
        let served = match command {
            Ok(_) if expected != 0 && expected != schema_version => Err(Code::WRONG_SCHEMA_VERSION
                .error(format!(
                    "Wrong schema version, current: {schema_version}, in request: {expected}"
                ))),
            command => command.and_then(|command| self.run(command, reply)),
        };
        if let Err(error) = served {
            reply.error(&error, self.answer());
        }
    }

    /// The buffer for the current request's immediate reply.
    fn answer(&mut self) -> &mut Vec<u8> {
        self.answered += 1;
        &mut self.replies
    }

    fn data(&mut self) -> Result<&mut Data> {
        self.data.as_deref_mut().map_err(|refusal| refusal.clone())
    }

    /// For a reply that another actor gives.
    fn responder(&self, reply: Reply) -> Responder {
        Responder { session: self.held.session.clone(), reply }
    }

    fn run(&mut self, command: Command, reply: Reply) -> Result<()> {
        match command {
            Command::Write(dml) => self.write(&dml, reply.sync)?,
            Command::Select(select) => self.select(select, reply.sync)?,
            Command::Ping => reply.ok(self.answer()),
            Command::Id => reply.features(self.answer()),
            Command::Vote => {
                let status = self.data.as_deref().map(Data::status).ok();
                self.core.manager.do_send(Vote { status, responder: self.responder(reply) });
            }
            Command::Login(login) => {
                let salt = self.caller.salt.clone();
                self.caller.user =
                    self.data()?.database.access(Visibility::Committed).log_in(&login, &salt)?;
                reply.ok(self.answer());
            }
            Command::Call { function, arguments } => self.call(&function, &arguments, reply)?,
            Command::Attach(request) => {
                self.authorize(&request)?;
                self.attach = Some((reply.sync, request));
                self.answered += 1;
            }
        }
        Ok(())
    }

    fn write(&mut self, dml: &Dml, sync: SyncId) -> Result<()> {
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let WriteRules { origin, quota, now } = self.rules.get_or_insert_with(|| WriteRules {
            origin: data.origin().map_err(Into::into),
            quota: Quota {
                tuple_size: data.core.config().memtx_max_tuple_size,
                memory: data.memory_limit(),
            },
            now: now(),
        });
        let written = data.database.write(
            dml,
            Writer { user: self.caller.user, quota: *quota },
            origin,
            *now,
        );
        let reply =
            Reply { sync, schema_version: data.database.schema_version(Visibility::Latest) };
        match written {
            Ok(tuple) => {
                reply.value(tuple.as_ref().map(|tuple| tuple.bytes()), &mut self.held.replies)
            }
            Err(error) => reply.error(&error, &mut self.held.replies),
        }
        self.held.requests.push((sync, None));
        Ok(())
    }

    fn select(&mut self, select: Select, sync: SyncId) -> Result<()> {
        let data = self.data.as_deref_mut().map_err(|refusal| refusal.clone())?;
        let follows_own_write =
            !self.held.requests.is_empty() || data.commits.is_pending(self.caller.last_held);
        let (visibility, out) = match follows_own_write {
            true => (Visibility::Latest, &mut self.held.replies),
            false => (Visibility::Committed, &mut self.replies),
        };
        let (user, reply) = (
            self.caller.user,
            Reply { sync, schema_version: data.database.schema_version(visibility) },
        );
        reply.data(out, |out| data.database.select(user, &select, visibility, out));
        match follows_own_write {
            true => self.held.requests.push((sync, Some(Box::new((user, select))))),
            false => self.answered += 1,
        }
        Ok(())
    }

    fn call(&mut self, function: &str, arguments: &[u8], reply: Reply) -> Result<()> {
        // While the node loads there are no users yet, and its operator most needs to look and to steer.
        let (user, is_operator) = (self.caller.user, self.caller.is_operator);
        match self.data() {
            Ok(data) => data.database.access(Visibility::Committed).check_call(user, function)?,
            Err(_) if is_operator && matches!(function, "box.info" | "box.cfg") => {}
            Err(refusal) => return Err(refusal),
        }
        let responder = self.responder(reply);
        match function {
            "box.info" => self.core.manager.do_send(Describe {
                status: self.data.as_deref().map(Data::status).ok(),
                responder,
            }),
            "box.cfg" => {
                self.core.manager.do_send(Reconfigure { arguments: arguments.to_vec(), responder })
            }
            "box.snapshot" => self.core.checkpointer.do_send(Checkpoint(responder)),
            _ => {
                return Err(
                    Code::NO_SUCH_PROC.error(format!("Procedure '{function}' is not defined"))
                );
            }
        }
        Ok(())
    }

    /// A JOIN that would end in a refusal to register is refused before any data is sent.
    fn authorize(&mut self, request: &Attach) -> Result<()> {
        let user = self.caller.user;
        let data = self.data()?;
        data.database.access(Visibility::Committed).check_universe(user, Privileges::READ)?;
        let membership = data.database.membership(Visibility::Committed);
        if matches!(request, Attach::Join(_)) && membership.id_of(request.instance()).is_none() {
            data.database.check_may_register(user)?;
            membership.lowest_free_id()?;
            data.origin()?;
        }
        Ok(())
    }
}

//! Giving the Lua runtime its node.

use std::os::fd::OwnedFd;
use std::rc::Rc;

use actix::{Actor, Context, Handler, Message};
use rustix::net::AddressFamily;
use tokio_util::either::Either;

use super::{Callees, Store};
use crate::actors::session::unauthenticated::Unauthenticated;
use crate::actors::session::{Handles, Session};
use crate::client::socket;
use crate::config::Address;
use crate::lua::{Exit, Host, Invocation, Runtime, Setup};
use crate::machine::CallToken;
use crate::proto::{Code, Result};
use crate::replication::replicaset;
use crate::storage::schema::Account;
use crate::txn::scripts::{LazyScripts, Scripts};
use crate::txn::{Call, Environment, ManagerCall};

#[derive(Clone)]
pub struct NodeHost {
    pub handles: Handles,
    pub callees: Callees,
    pub default_memory: usize,
}

impl NodeHost {
    /// This must be called on the Store's thread. A runtime that is there already, or that has a script, runs from now
    /// on. Any other starts at the first call that needs it.
    pub fn into_scripts(
        self,
        invocation: Option<Invocation>,
        exit: impl Fn(Exit) + Clone + 'static,
    ) -> LazyScripts {
        let (is_due, fail) =
            (invocation.is_some() || Runtime::of_this_thread().is_some(), exit.clone());
        let scripts = LazyScripts::new(Box::new(move || {
            let setup = Setup {
                invocation: invocation.clone(),
                command: None,
                exit: Box::new(exit.clone()),
            };
            let runtime = Runtime::of_this_thread().map_or_else(|| Runtime::start(setup), Ok)?;
            runtime.attach(Box::new(self.clone()));
            Ok(runtime as Rc<dyn Scripts>)
        }));
        if let Some(Err(error)) = is_due.then(|| scripts.start()).flatten() {
            fail(Exit::Failed(error.message.into()));
        }
        scripts
    }
}

/// The answer to a script's call comes through the Store's mailbox, so the script finds what the callee has told the Store.
#[derive(Message)]
#[rtype(result = "()")]
struct Outcome(CallToken, Result<Option<Vec<u8>>>);

impl Handler<Outcome> for Store {
    type Result = ();

    fn handle(&mut self, Outcome(token, outcome): Outcome, _: &mut Context<Self>) {
        token.deliver(outcome);
    }
}

impl Host for NodeHost {
    fn env(&self) -> &dyn Environment {
        &*self.handles.node
    }

    fn default_memory(&self) -> usize {
        self.default_memory
    }

    fn call(&self, call: Call, token: CallToken) {
        // A script that asks for the status holds the Store up meanwhile.
        if matches!(call, Call::Manager(ManagerCall::Info(_))) {
            return self.callees.call(call, token);
        }
        let store = self.callees.store.clone();
        self.callees
            .call(call, CallToken::new(move |outcome| store.do_send(Outcome(token, outcome))));
    }

    fn listen(&self, addresses: Vec<Address>) -> Result<()> {
        let bound = self.handles.listeners.replace(&addresses, &self.handles).map_err(
            |(endpoint, cause)| {
                Code::CFG.error(format!(
                    "Incorrect value for option 'listen': cannot listen on {endpoint}: {cause}"
                ))
            },
        )?;
        self.callees.manager.do_send(replicaset::Input::Listening(addresses, bound));
        Ok(())
    }

    fn adopt(&self, socket: OwnedFd, account: Account) -> Result<()> {
        let start = || {
            rustix::io::ioctl_fionbio(&socket, true)?;
            let (plain, peer) = match rustix::net::sockopt::socket_domain(&socket)? {
                AddressFamily::UNIX => (
                    Either::Right(tokio::net::UnixStream::from_std(socket.into())?),
                    "unix/:(socket)".into(),
                ),
                _ => {
                    let stream = tokio::net::TcpStream::from_std(socket.into())?;
                    let peer = stream.peer_addr()?.to_string();
                    (socket::from_tcp(stream)?, peer)
                }
            };
            let user = (Some(Unauthenticated::new(self.handles.node.instance())), Some(account));
            Session::new(
                self.handles.clone(),
                (plain.into(), self.handles.io_threads.seat()),
                peer,
                user,
                self.handles.stop.subscribe(),
            )
        };
        Ok(start().map(|session| _ = session.start())?)
    }
}

//! The node: its options, its status, its built-in functions, and the values that clients watch.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::PathBuf;
use std::time::Duration;

use serde::Serialize;
use tokio::sync::oneshot;

use super::session::{account_of, with_users};
use super::{Bytes, Natives};
use crate::config::Config;
use crate::lua::failure::{Failure, Result};
use crate::lua::fibers::wait;
use crate::lua::{Exit, Host, LogSettings, Runtime};
use crate::machine::CallToken;
use crate::proto::status::{NodeState, ReadOnlyReason};
use crate::proto::vshard::Values;
use crate::proto::{Code, InstanceUuid, Lsn, ReplicaId, Version};
use crate::storage::Visibility;
use crate::txn::{Call, ManagerCall, RouterCall, RouterRequest, router_user, stopping};

/// `box.info` does not yield, so the Store waits for the ReplicasetManager's part. That takes microseconds.
const STATUS_TIMEOUT: Duration = Duration::from_secs(1);

/// The fields of `box.info` that scripts read on every call, and that the Store knows by itself.
#[derive(Serialize)]
struct Brief {
    status: NodeState,
    ro: bool,
    ro_reason: Option<ReadOnlyReason>,
    id: Option<ReplicaId>,
    uuid: InstanceUuid,
    lsn: Lsn,
}

fn brief() -> Result<Option<Brief>> {
    let runtime = Runtime::current()?;
    let Some(state) = runtime.events.borrow().as_ref().map(|events| events.state.clone()) else {
        return Ok(None);
    };
    let (id, lsn) = runtime.access(|access| {
        Ok(access.look(|database| {
            let id = database.own_id(Visibility::Latest);
            (id, id.map(|id| database.logged_vclock().get(id)).unwrap_or_default())
        }))
    })?;
    let (uuid, ro) = (runtime.host()?.env().instance(), state.read_only.is_some());
    Ok(Some(Brief {
        status: state.status,
        ro,
        ro_reason: state.read_only,
        id: id.or(Some(ReplicaId::LOCAL)),
        uuid,
        lsn,
    }))
}

/// Gives all of `box.info`, encoded. In a trigger, the Store's part is as a fiber last saw it.
fn status() -> Result<Bytes> {
    let runtime = Runtime::current()?;
    if let Some(status) = runtime.lent.with(|access| access.status()).flatten() {
        runtime.status.replace(Some(status));
    }
    let (store, (answer, answered)) =
        (runtime.status.borrow().clone().map(Box::new), crossbeam_channel::bounded(1));
    runtime.host()?.call(
        Call::Manager(ManagerCall::Info(store)),
        CallToken::new(move |outcome| _ = answer.send(outcome)),
    );
    let outcome = answered
        .recv_timeout(STATUS_TIMEOUT)
        .map_err(|_| Code::TIMEOUT.error("The node's status is not at hand; ask again"))?;
    Ok(outcome?.unwrap_or_default().into())
}

/// Calls a built-in function with encoded arguments, as a client would.
fn call(function: String, arguments: Bytes) -> Result<Option<Bytes>> {
    let runtime = Runtime::current()?;
    let (host, user) = (runtime.host()?, runtime.scheduler.user());
    if !runtime.is_trusted() {
        with_users(&runtime, |users| users.check_call(users.user_of(user)?, &function))?;
    }
    ask(host, Call::of(&function, &arguments, || None)?)
}

/// Calls a function of `crud` or `vshard.router`. A node's own script needs no right to, as in Tarantool.
fn call_router(name: String, arguments: Bytes) -> Result<Option<Bytes>> {
    let runtime = Runtime::current()?;
    let (account, is_trusted) = (runtime.scheduler.user(), runtime.is_trusted());
    let call = runtime.access(|access| {
        let user = access.user(account)?;
        access.look(|database| {
            if !is_trusted {
                router_user(database, user, &name, &arguments)?;
            }
            let request = RouterRequest::Function { name, arguments: Values(arguments.to_vec()) };
            let call = RouterCall::new(database, user, request)?;
            Ok(RouterCall { is_superuser: call.is_superuser || is_trusted, ..call })
        })
    })?;
    ask(runtime.host()?, Call::Router(call))
}

/// Waits until the cluster has made the change that the fiber has just tried out on a router.
#[cold]
pub fn change_schema(runtime: &Runtime) -> Result<()> {
    let Some(call) = runtime.access(|access| Ok(access.take_change()))? else { return Ok(()) };
    ask(runtime.host()?, Call::Router(call)).map(drop)
}

fn ask(host: &dyn Host, call: Call) -> Result<Option<Bytes>> {
    let (answer, answered) = oneshot::channel();
    host.call(call, CallToken::new(|outcome| _ = answer.send(outcome)));
    let outcome = wait(answered, None)?.and_then(Result::ok).ok_or_else(stopping)?;
    Ok(outcome?.map(Bytes::from))
}

#[derive(Serialize)]
struct OptionKind {
    is_live: bool,
    /// It has been set outright.
    is_given: bool,
}

pub fn register(natives: &mut Natives) {
    natives.plain("brief_status", brief);
    natives.plain("status", status);
    natives.plain("node_call", call);
    natives.plain("router_call", call_router);
    natives.plain("is_sharding_option", |name: String| {
        Ok(Config::vshard_options().any(|it| it == name))
    });
    natives.plain("tell_change", || Runtime::current().map(|runtime| runtime.tell_change()));
    natives.plain("linearize", || ask(Runtime::current()?.host()?, Call::Linearize));
    natives.plain("await_quorum", || {
        ask(Runtime::current()?.host()?, Call::Manager(ManagerCall::AwaitQuorum))
    });
    natives.plain("versions", || Ok((Version::OURS.to_string(), env!("CARGO_PKG_VERSION"))));
    natives.plain("procedure_names", || {
        Ok(Vec::from_iter(Runtime::current()?.host()?.env().hooks().procedures.keys().cloned()))
    });
    natives.plain("memory_is_full", || Ok(Runtime::current()?.memory_is_full()));
    natives.plain("lua_memory", || {
        let runtime = Runtime::current()?;
        Ok((runtime.vm.memory.used(), runtime.vm.memory.limit()))
    });

    natives.plain("options", || {
        let runtime = Runtime::current()?;
        runtime.host().map(|host| host.env().config().values(host.default_memory()))
    });
    // It gives nil for an option that the node lacks.
    natives.plain("option_kind", |name: String| {
        let is_given =
            Runtime::current()?.host.get().is_some_and(|host| host.env().config().is_given(&name));
        Ok(Config::OPTIONS
            .iter()
            .find(|option| option.name == name)
            .map(|option| OptionKind { is_live: option.is_live, is_given }))
    });
    natives.plain("inapplicable", |name: String| Ok(crate::config::inapplicable::reason(&name)));

    // Both have the value encoded.
    natives.plain("event", |key: String| {
        let runtime = Runtime::current()?;
        let Some((events, host)) = runtime.events.borrow().clone().zip(runtime.host.get()) else {
            return Ok(None);
        };
        Ok(events.value(&key, host.env().instance()).map(|value| Bytes::from(value.to_vec())))
    });
    natives.plain("broadcast", |key: String, value: Option<Bytes>| {
        Ok(Runtime::current()?
            .outbox
            .borrow_mut()
            .broadcast(key, value.map(|value| value.into_vec().into()))?)
    });
}

pub fn register_trusted(natives: &mut Natives) {
    natives.plain("missing_modules", || Ok(crate::lua::MISSING_MODULES));
    natives.plain("is_command", || Ok(Runtime::current()?.setup.command.is_some()));
    natives.plain("exit", |status: i32, failure: Option<Bytes>| {
        let failure = failure.map(|text| Exit::Failed(String::from_utf8_lossy(&text).into_owned()));
        (Runtime::current()?.setup.exit)(failure.unwrap_or(Exit::Requested(status)));
        Ok(())
    });
    // This and the next take an encoded map of options.
    natives.plain("start_node", |options: Bytes| {
        let runtime = Runtime::current()?;
        let command = runtime.setup.command.as_ref().ok_or("the node is running")?;
        command
            .start_node(Config::of_script(&options)?)
            .map_err(|problem| Code::CFG.error(problem).into())
    });
    natives.plain("listen", |options: Bytes| {
        Ok(Runtime::current()?.host()?.listen(Config::of_script(&options)?.listen)?)
    });
    natives.plain("configure_log", |settings: LogSettings| {
        Ok(Runtime::current()?
            .setup
            .command
            .as_ref()
            .map(|command| command.configure_log(settings))
            .transpose()?
            .is_some())
    });
    natives.plain("change_directory", |path: String| {
        Ok(std::env::set_current_dir(path).map(|()| true)?)
    });
    natives.plain("absolute_path", |path: String| {
        Ok(std::path::absolute(path)?.components().collect::<PathBuf>().display().to_string())
    });
    // It counts the xlogs in the first directory, unless that is the second.
    natives.plain("xlogs_elsewhere", |directory: PathBuf, own: PathBuf| {
        let is_xlog =
            |entry: &fs::DirEntry| entry.path().extension().is_some_and(|suffix| suffix == "xlog");
        let is_other =
            directory != own && fs::canonicalize(&directory).ok() != fs::canonicalize(own).ok();
        Ok(is_other.then(|| {
            fs::read_dir(directory).into_iter().flatten().flatten().filter(is_xlog).count()
        }))
    });
    natives.plain("is_root", || Ok(rustix::process::geteuid().is_root()));
    natives.plain("park_for_ever", || -> Result<()> {
        let runtime = Runtime::current()?;
        loop {
            runtime.park(None)?;
        }
    });
    natives.plain("pid", || Ok(std::process::id()));
}

/// Serves a client on `socket`, as this user or else as `guest`.
pub fn adopt(socket: OwnedFd, user: Option<&str>) -> Result<()> {
    let runtime = Runtime::current()?;
    let account = with_users(&runtime, |users| account_of(users, user, None))?;
    runtime.host()?.adopt(socket, account).map_err(Failure::from)
}

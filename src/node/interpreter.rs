//! Running a script as the `tarantool` command does: Lua comes first, and `box.cfg` starts the node.
//!
//! The calling thread runs the fibers by itself until then, and afterwards is the Store's.

use std::error::Error;
use std::future::poll_fn;
use std::io;
use std::task::Poll;

use actix_rt::{Arbiter, System};
use tokio::sync::{mpsc, oneshot};
use tracing::{info, warn};

use super::{Node, NodeError};
use crate::actors::alarm::Alarm;
use crate::config::Config;
use crate::lua::{Command, Exit, Runtime, Setup};
use crate::txn::scripts::{Notice, Scripts};
use crate::typed::Hooks;

pub use crate::lua::{Completer, Input, Invocation, LogSettings, OpenTerminal, Step, Terminal};

/// This is the release of Tarantool that lycosa behaves as.
pub const VERSION: &dyn std::fmt::Display = &crate::proto::Version::OURS;

struct Process {
    nodes: mpsc::UnboundedSender<Node>,
    configure_log: fn(LogSettings) -> io::Result<()>,
    terminal: OpenTerminal,
}

impl Command for Process {
    fn start_node(&self, config: Config) -> Result<(), String> {
        let node = Node::launch(config, Hooks::default(), false, Some(Arbiter::current()));
        node.map(|node| _ = self.nodes.send(node)).map_err(|cause| cause.to_string())
    }

    fn configure_log(&self, settings: LogSettings) -> io::Result<()> {
        (self.configure_log)(settings)
    }

    fn terminal(&self) -> OpenTerminal {
        self.terminal
    }
}

/// Runs the fibers until none can ever run again, or until `is_over`.
async fn run_alone(runtime: &Runtime, is_over: impl Fn() -> bool) {
    let mut alarm = Alarm::default();
    loop {
        runtime.notify(Notice::NextTurn);
        runtime.notify(Notice::Timer);
        let wants_turn = runtime.run(None);
        if is_over() || !runtime.has_future() {
            return;
        }
        if wants_turn || runtime.has_work() {
            tokio::task::yield_now().await;
            poll_fn(|task| Poll::Ready(runtime.poll_wakeups(task.waker()))).await;
            continue;
        }
        poll_fn(|task| match runtime.poll_wakeups(task.waker()) {
            true => Poll::Ready(()),
            false => alarm.poll(runtime.next_wakeup(), task),
        })
        .await;
    }
}

/// Returns the process's exit status. `catch_signals` is called inside the runtime, and its future names the signal that stops the script.
pub fn run<Signal: Future<Output = &'static str>>(
    invocation: Invocation,
    configure_log: fn(LogSettings) -> io::Result<()>,
    terminal: OpenTerminal,
    catch_signals: impl FnOnce() -> io::Result<Signal>,
) -> Result<i32, Box<dyn Error>> {
    System::new().block_on(async {
        let ((exit, mut exits), (nodes, mut started)) =
            (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let (signal, mut node) = (catch_signals()?, None::<Node>);
        let runtime = Runtime::start(Setup {
            invocation: Some(invocation),
            command: Some(Box::new(Process { nodes, configure_log, terminal })),
            exit: Box::new(move |reason| _ = exit.send(reason)),
        })?;
        let life = async {
            run_alone(&runtime, || !started.is_empty()).await;
            node = started.try_recv().ok();
            if let Some(node) = &node {
                node.failure().await;
            }
        };
        let exit = tokio::select! {
            biased;
            exit = exits.recv() => exit,
            name = signal => {
                info!("got {name}; shutting down");
                None
            }
            () = life => exits.try_recv().ok(),
        };
        let stopped = stop(&runtime, node).await;
        runtime.close();
        match (exit, stopped) {
            (Some(Exit::Failed(error)), _) => Err(error.into()),
            // A script may remove its data directory before it exits.
            (Some(Exit::Requested(status)), Err(error)) if error.is_file_missing() => {
                warn!("{error}");
                Ok(status)
            }
            (_, Err(error)) => Err(error.into()),
            (Some(Exit::Requested(status)), Ok(())) => Ok(status),
            (None, Ok(())) => Ok(0),
        }
    })
}

async fn stop(runtime: &Runtime, node: Option<Node>) -> Result<(), NodeError> {
    if let Some(node) = node {
        return node.stop().await;
    }
    let (watcher, done) = oneshot::channel::<()>();
    runtime.notify(Notice::Stopping(Box::new(done)));
    run_alone(runtime, || watcher.is_closed()).await;
    Ok(())
}

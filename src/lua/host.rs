//! What the runtime is given by the node, and by the process that it runs in.

use std::os::fd::OwnedFd;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::config::{Address, Config};
use crate::machine::CallToken;
use crate::proto::Result;
use crate::storage::schema::Account;
use crate::txn::{Call, Environment};

pub struct Setup {
    /// A runtime without this is a sandbox.
    pub invocation: Option<Invocation>,
    /// It has this if the script starts the node, and not the node the script.
    pub command: Option<Box<dyn Command>>,
    /// This stops the node, or the process.
    pub exit: Box<dyn Fn(Exit)>,
}

/// What the operator has asked Lua to run.
#[derive(Debug, Default, Clone, Serialize)]
pub struct Invocation {
    /// These run first, in their order.
    pub steps: Vec<Step>,
    /// The script. `-` is standard input.
    pub script: Option<String>,
    /// This is the script's text, if it is in no file.
    pub source: Option<String>,
    /// The script gets these.
    pub arguments: Vec<String>,
    /// A script finds this in `arg[-1]`, to start another like itself.
    pub program: Option<String>,
    /// The application and the roles of Tarantool 3's file run first.
    pub follows_file: bool,
    /// A console on the terminal follows.
    pub is_interactive: bool,
}

/// One option of the `tarantool` command.
#[derive(Debug, Clone, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Step {
    /// `-e`.
    Execute(String),
    /// `-l`.
    Require(String),
}

#[derive(Debug, Clone)]
pub enum Exit {
    /// The script has called `os.exit` with this status.
    Requested(i32),
    /// The script has raised this error.
    Failed(String),
}

/// What a script has said about the log. What it has left out stays as it is.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct LogSettings {
    /// The lines are appended to this.
    pub file: Option<PathBuf>,
    /// It is on Tarantool's scale, from 0 to 7.
    pub level: Option<u8>,
    /// The lines are JSON.
    pub is_json: Option<bool>,
}

/// The process of `lycosa lua`, which belongs to its script.
pub trait Command {
    /// The node's Store is to run on this thread. An error is the text for the script.
    fn start_node(&self, config: Config) -> Result<(), String>;

    fn configure_log(&self, settings: LogSettings) -> std::io::Result<()>;

    fn terminal(&self) -> OpenTerminal;
}

/// It is called on the thread that is to read.
pub type OpenTerminal = fn(Completer) -> std::io::Result<Box<dyn Terminal>>;

/// It gives the names that begin with a word.
pub type Completer = Box<dyn Fn(&str) -> Vec<String>>;

/// Standard input, as a console reads it.
pub trait Terminal {
    /// It blocks.
    fn read_line(&mut self, prompt: &str) -> std::io::Result<Input>;

    /// Adds a whole statement to the history.
    fn remember(&mut self, statement: &str);
}

/// What the user has done at a prompt.
#[derive(Debug)]
pub enum Input {
    /// It lacks its line break.
    Line(String),
    /// Ctrl-C.
    Interrupted,
    /// Ctrl-D, or the end of a pipe.
    End,
}

/// The node that the runtime belongs to. All of this is called on the Store's thread.
pub trait Host {
    fn env(&self) -> &dyn Environment;

    /// This is the default of `memtx_memory`.
    fn default_memory(&self) -> usize;

    fn call(&self, call: Call, token: CallToken);

    /// Makes these the addresses that clients connect to.
    fn listen(&self, addresses: Vec<Address>) -> Result<()>;

    /// Serves a client on a socket that a script has opened.
    fn adopt(&self, socket: OwnedFd, account: Account) -> Result<()>;
}

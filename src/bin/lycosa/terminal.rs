//! Reading lines for a console: with editing, history and completion from a terminal, and plainly from anything else.

use std::fs::{File, Permissions};
use std::io::{self, BufRead, IsTerminal, Read};
use std::os::unix::fs::{OpenOptionsExt, PermissionsExt};
use std::path::PathBuf;

use lycosa::internal::interpreter::{Completer, Input, Terminal};
use rustix::termios::{OptionalActions, Termios, tcgetattr, tcsetattr};
use rustyline::error::ReadlineError;
use rustyline::history::FileHistory;
use rustyline::{CompletionType, Config, Context, Editor};

const HISTORY_FILE: &str = ".lycosa_history";
const HISTORY_LEN: usize = 1000;
/// A statement may hold a password.
const HISTORY_MODE: u32 = 0o600;
const MAX_LINE: u64 = 16 << 20;

pub fn open(complete: Completer) -> io::Result<Box<dyn Terminal>> {
    if !io::stdin().is_terminal() {
        return Ok(Box::new(Piped));
    }
    let config = Config::builder().completion_type(CompletionType::List);
    let config = config.max_history_size(HISTORY_LEN).map_err(io::Error::other)?.build();
    let mut editor = Editor::with_config(config).map_err(io::Error::other)?;
    editor.set_helper(Some(Names(complete)));
    let history = private_history();
    if let Some(path) = &history {
        _ = editor.load_history(path);
    }
    Ok(Box::new(Interactive { editor, history }))
}

/// There is no file unless its owner alone can read it.
fn private_history() -> Option<PathBuf> {
    let path = std::env::home_dir()?.join(HISTORY_FILE);
    let file = File::options().append(true).create(true).mode(HISTORY_MODE).open(&path).ok()?;
    // It may be a link to /dev/null, whose mode must stay.
    file.metadata().ok().filter(|it| it.is_file())?;
    file.set_permissions(Permissions::from_mode(HISTORY_MODE)).ok().map(|()| path)
}

struct Piped;

impl Terminal for Piped {
    fn read_line(&mut self, _: &str) -> io::Result<Input> {
        let mut line = Vec::new();
        match io::stdin().lock().take(MAX_LINE).read_until(b'\n', &mut line)? as u64 {
            0 => Ok(Input::End),
            MAX_LINE => Err(io::Error::other(format!("a line must be under {MAX_LINE} bytes"))),
            _ => {
                let line = String::from_utf8(line).map_err(io::Error::other)?;
                Ok(Input::Line(line.trim_end_matches(['\r', '\n']).into()))
            }
        }
    }

    fn remember(&mut self, _: &str) {}
}

struct Interactive {
    editor: Editor<Names, FileHistory>,
    history: Option<PathBuf>,
}

impl Terminal for Interactive {
    fn read_line(&mut self, prompt: &str) -> io::Result<Input> {
        match self.editor.readline(prompt) {
            Ok(line) => Ok(Input::Line(line)),
            Err(ReadlineError::Interrupted) => Ok(Input::Interrupted),
            Err(ReadlineError::Eof) => Ok(Input::End),
            Err(error) => Err(io::Error::other(error)),
        }
    }

    fn remember(&mut self, statement: &str) {
        _ = self.editor.add_history_entry(statement);
        if let Some(path) = &self.history {
            _ = self.editor.append_history(path);
        }
    }
}

/// It completes a name such as `box.space.users:sel`.
struct Names(Completer);

impl rustyline::completion::Completer for Names {
    type Candidate = String;

    fn complete(
        &self,
        line: &str,
        end: usize,
        _: &Context,
    ) -> rustyline::Result<(usize, Vec<String>)> {
        let is_in_name = |c: char| c.is_ascii_alphanumeric() || "_.:".contains(c);
        let start = line[..end].trim_end_matches(is_in_name).len();
        Ok((start, self.0(&line[start..end])))
    }
}

impl rustyline::hint::Hinter for Names {
    type Hint = String;
}

impl rustyline::highlight::Highlighter for Names {}
impl rustyline::validate::Validator for Names {}
impl rustyline::Helper for Names {}

/// Puts the terminal's modes back, since the process may end while another thread is editing a line.
pub struct SavedModes(Option<Termios>);

impl SavedModes {
    pub fn now() -> Self {
        Self(tcgetattr(io::stdin()).ok())
    }
}

impl Drop for SavedModes {
    fn drop(&mut self) {
        // A job in the background would be stopped for setting them.
        let is_foreground =
            rustix::termios::tcgetpgrp(io::stdin()) == Ok(rustix::process::getpgrp());
        if let Some(modes) = self.0.as_ref().filter(|_| is_foreground) {
            _ = tcsetattr(io::stdin(), OptionalActions::Now, modes);
        }
    }
}

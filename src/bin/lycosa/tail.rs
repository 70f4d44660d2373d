//! `lycosa tail`: the change stream of any master, as JSON lines.

use std::fs::{self, File};
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::pin::pin;
use std::time::{Duration, Instant, UNIX_EPOCH};

use clap::{ArgAction, ArgMatches, Command, value_parser};
use itertools::Itertools;
use lycosa::{ChangeEvent, Changes, Client, Commit, Position, Subscription};

use crate::arguments::{address, flag, option};
use crate::pipe::Pipe;
use crate::{Outcome, catch_stop_signals};

/// The position file is written at most this often, since each time costs two syncs.
const SAVE_INTERVAL: Duration = Duration::from_millis(200);

const NOTES: &str = "Each line is one transaction, with its position and its changes. From lycosa each change has its old and new row. It follows as an anonymous \
replica, so the user needs the role 'replication', and it reconnects by itself. At a router it follows every replica set, with the same login.

The position file never runs ahead of what has been printed. Into a pipe, each line waits until the reader has taken \
the last, and counts only once it is taken. After SIGTERM or SIGINT it is exact; after a crash, \
the last lines may come again.

Examples:
  lycosa tail replicator:secret@3301 --space users
  lycosa tail replicator:secret@3301 --content --position-file users.position >> users.jsonl";

pub fn command() -> Command {
    Command::new("tail")
        .about("Print the changes of a lycosa or Tarantool server, or of a sharded cluster, as JSON lines")
        .after_help(NOTES)
        .args([
            address("address", "The server, as user:password@host:port or its data directory; further members are tried if it fails").value_name("NODE").required(true).num_args(1..),
            option("space", "NAME", "Print only this space; may be repeated").action(ArgAction::Append),
            option("position-file", "FILE", "Keep the position here, and if the file exists, go on from it").value_parser(value_parser!(PathBuf)),
            flag("content", "Start with the rows that exist now"),
            option("after", "POSITION", "Start after this position, such as 1:500,2:7 [default: now]").conflicts_with("content").value_parser(value_parser!(Position)),
        ])
}

pub async fn run(arguments: &ArgMatches) -> Outcome {
    let file = arguments.get_one::<PathBuf>("position-file").map(PathBuf::as_path);
    let subscription =
        match file.map(load).transpose()?.flatten().or(arguments.get_one("after").cloned()) {
            Some(position) => Subscription::after(position),
            None if arguments.get_flag("content") => Subscription::with_content(),
            None => Subscription::from_now(),
        };
    let spaces = arguments.get_many::<String>("space").into_iter().flatten();
    let client = Client::new(arguments.get_many::<String>("address").into_iter().flatten())?;
    let changes = client.changes(spaces.fold(subscription, Subscription::space)).await?;

    let mut output = Output {
        lines: BufWriter::with_capacity(1 << 16, io::stdout().lock()),
        pipe: file.map(|_| Pipe::of_stdout()).transpose()?.flatten(),
        file,
        unsaved: None,
        saved_at: None,
    };
    let outcome = print(changes, &mut output).await.and(Ok(()));
    let saved = output.save();
    match outcome.and(saved) {
        // The reader has gone, as in `lycosa tail ADDRESS | head`.
        Err(error)
            if error
                .downcast_ref::<io::Error>()
                .is_some_and(|error| error.kind() == io::ErrorKind::BrokenPipe) =>
        {
            Ok(())
        }
        outcome => outcome,
    }
}

async fn print(mut changes: Changes, output: &mut Output<'_>) -> Outcome {
    let mut stop = pin!(catch_stop_signals()?);
    loop {
        let due = output.saved_at.map_or_else(Instant::now, |saved_at| saved_at + SAVE_INTERVAL);
        if output.unsaved.is_some() && due <= Instant::now() {
            output.save()?;
        }
        let event = tokio::select! {
            biased;
            _ = &mut stop => return Ok(()),
            event = changes.recv() => event?,
            () = tokio::time::sleep_until(due.into()), if output.unsaved.is_some() => continue,
        };
        for line in lines(&event) {
            writeln!(output.lines, "{line}")?;
            if let Some(pipe) = &output.pipe {
                output.lines.flush()?;
                tokio::select! {
                    biased;
                    drained = pipe.drain() => drained?,
                    _ = &mut stop => return Ok(()),
                }
            }
        }
        output.unsaved = event.position().filter(|_| output.file.is_some()).cloned();
        if !changes.has_next() {
            output.lines.flush()?;
        }
    }
}

struct Output<'a> {
    lines: BufWriter<io::StdoutLock<'static>>,
    file: Option<&'a Path>,
    /// The lines go here if the position must wait for their reader.
    pipe: Option<Pipe>,
    /// These are the positions of the last event that went into `lines`, and of the last that left the pipe.
    unsaved: Option<Position>,
    saved_at: Option<Instant>,
}

fn lines(event: &ChangeEvent) -> Vec<String> {
    match event {
        ChangeEvent::Content(rows) => {
            rows.iter().map(|row| format!(r#"{{"content": true, "changes": [{row}]}}"#)).collect()
        }
        ChangeEvent::Commit(commit @ Commit { changes, position, origin, time, .. }) => {
            let mark = if commit.is_move() { r#""move": true, "# } else { "" };
            let form = if commit.is_from_log { r#""requests": true, "# } else { "" };
            let time = time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
            let changes = changes.iter().format(", ");
            vec![format!(
                r#"{{"position": "{position}", "origin": {origin}, "time": {time:.6}, {mark}{form}"changes": [{changes}]}}"#
            )]
        }
        _ => Vec::new(),
    }
}

impl Output<'_> {
    fn save(&mut self) -> Outcome {
        // What a pipe's reader has taken counts even if it has gone since.
        if self.pipe.is_none() {
            self.lines.flush()?;
        }
        if let (Some(path), Some(position)) = (self.file, self.unsaved.take()) {
            // Where the lines go to a file, they must be on its disk before the position is. A pipe refuses.
            _ = rustix::fs::fdatasync(self.lines.get_ref());
            store(path, &position)
                .map_err(|error| format!("cannot write {}: {error}", path.display()))?;
            self.saved_at = Some(Instant::now());
        }
        Ok(())
    }
}

fn load(path: &Path) -> Outcome<Option<Position>> {
    let unusable = |problem: &dyn std::fmt::Display| {
        format!(
            "cannot go on from {}: {problem}; correct the file, or remove it to start afresh",
            path.display()
        )
    };
    match fs::read_to_string(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(unusable(&error).into()),
        Ok(text) => {
            Ok(Some(text.trim_start_matches('\u{feff}').parse().map_err(|error| unusable(&error))?))
        }
    }
}

/// The file has the old position or the new, whenever the machine stops.
fn store(path: &Path, position: &Position) -> io::Result<()> {
    let draft = path.with_added_extension("inprogress");
    let mut file = File::create(&draft)?;
    file.write_all(format!("{position}\n").as_bytes())?;
    file.sync_data()?;
    fs::rename(draft, path)
}
